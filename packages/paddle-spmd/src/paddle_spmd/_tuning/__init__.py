"""Chooses the degrees of parallelism for a decoder, from its sizes alone. It needs no Paddle.

`configs` and `model_spec` describe the model, and `layout` a way to train it. `layers` prices one
layer on one device with the cost model of `_planning.cluster`, and `step` adds the layers up to a
training step. `estimate` and `tune` are the entry points, and `settings` spells a layout for
Paddle.
"""
