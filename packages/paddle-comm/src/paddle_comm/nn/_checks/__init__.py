"""Keeps a sharded model's results equal to the serial model's, or raises in its first calls."""
