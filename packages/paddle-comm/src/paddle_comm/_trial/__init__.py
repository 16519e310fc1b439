"""Starts real ranks on this machine and times collectives, for the command and the benchmarks."""
