"""Predicts what Paddle 3.3 does with one sharded op, which is not always what its registry says.

`OpPredictor` applies the op's rule with Paddle's `quirks`, and returns an `OpExecution`. `hazards`
then says whether that execution computes a wrong result or crashes.
"""
