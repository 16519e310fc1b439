"""Puts the patch between an optimizer and its callers: its methods, and torch's functions."""
