"""What Paddle 3.3 really does with a sharded op, which is not always what its registry says."""
