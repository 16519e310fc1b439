"""Copies between processes."""
