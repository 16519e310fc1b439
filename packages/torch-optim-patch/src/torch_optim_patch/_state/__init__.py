"""Converts one value of an optimizer's state to and from the form that checkpoints store.

The stored form has the same keys and global shapes at every world size, also for quantized state.
"""
