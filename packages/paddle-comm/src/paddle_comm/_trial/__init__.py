"""Runs collectives on real ranks of this machine, and times them."""
