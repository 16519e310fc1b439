"""Finds the tensors and numbers that an object can reach, and gives each a stable path.

The walk follows references without running any of the model's code.
"""
