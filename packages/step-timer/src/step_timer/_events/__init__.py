"""Events in the training process: their clocks, their buffer and the log that they are written to.

This layer runs inside the user's training loop, so it imports neither NumPy nor a framework.
"""
