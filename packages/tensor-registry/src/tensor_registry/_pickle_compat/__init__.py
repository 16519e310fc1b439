"""Forwards the module paths that pickles from release 0.1.0 hold.

The package adds this folder to its `__path__`, so `tensor_registry._manifest` still imports.
"""
