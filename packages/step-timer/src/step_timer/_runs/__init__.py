"""Finds a run's logs, and tells whether it hangs, from the two ends of each log alone.

`run` and the training process itself use this layer while a job is stuck, so it needs no NumPy.
"""
