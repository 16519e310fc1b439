"""Saves and loads the state of patched optimizers."""
