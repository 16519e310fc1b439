"""A model's weights as `state_dict` names them, and the part of each that this rank holds.

A scan describes one process's objects. This layer describes what is the same however a model is
wrapped or sharded, as ordinary checkpoints and `Publisher` need.
"""
