"""The manifest, which describes a model's state without holding its values.

This layer builds a manifest from a scan, validates one from JSON, and applies `exclude` to one.
"""
