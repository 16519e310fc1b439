"""Tries an optimizer on real CPU ranks: trains, saves, resumes on other ranks, and compares.

The commands, the tests and the benchmarks share this code. The patch itself does not use it.
"""
