"""Sends a sharded trainer's weights to replicas: `Publisher` and `Subscriber`.

A publisher keeps snapshots of its own rank's shards, and knows nothing of other ranks or of the
replicas. A subscriber works out which publisher has each piece that it needs, and sends the digest
of what it holds there. The answer is nothing, the changes since an earlier snapshot, or the piece.
"""
