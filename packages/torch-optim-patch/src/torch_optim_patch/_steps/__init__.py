"""Chooses how to step an optimizer, and runs its steps that way."""
