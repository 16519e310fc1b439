"""The former name of `paddle_spmd._rule_testing`."""
