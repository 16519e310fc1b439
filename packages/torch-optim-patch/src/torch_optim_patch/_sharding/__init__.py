"""Locates each rank's shard of a parameter, and walks an optimizer's groups and nested state."""
