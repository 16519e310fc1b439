"""Runs an optimizer's unmodified step on plain tensors: local shards, or gathered parameters."""
