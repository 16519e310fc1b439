"""Whole graphs on a mesh: propagation, the cost model, hazard checks, search, and saved plans.

This layer runs the per-op predictions of `_prediction` over a graph. It needs no Paddle.
"""
