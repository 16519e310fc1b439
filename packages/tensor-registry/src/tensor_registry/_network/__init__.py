"""Copies models between processes: `serve` and `pull` over TCP or NIXL, and `broadcast`."""
