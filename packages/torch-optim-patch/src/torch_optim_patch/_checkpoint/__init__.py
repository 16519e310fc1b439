"""Implements the patched `state_dict` and `load_state_dict`."""
