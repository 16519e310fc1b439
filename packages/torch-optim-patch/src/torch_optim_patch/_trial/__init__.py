"""Trials of an optimizer on real CPU ranks: train, save, resume elsewhere, and compare."""
