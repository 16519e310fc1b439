"""Forwards the module paths that pickles from 0.1.0 hold, for modules that have since moved.

This folder is on the package's `__path__`, so `_plan.py` here is imported as `paddle_spmd._plan`.
Nothing but `pickle` should import these modules.
"""
