"""Learns how an optimizer behaves by stepping clones of it, so that training is not affected.

`schema` finds the state that the optimizer will create, and `dry_run` finds how it can be stepped.
"""
