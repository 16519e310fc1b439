"""Judges sharding rules by running their ops on simulated devices."""
