"""Saves and loads models as safetensors files, and reads ordinary checkpoints."""
