"""Tests single rules on random cases, by running their ops in NumPy on simulated devices.

`verify_rule` tests one of this package's rules, and `audit` tests the installed Paddle's. Whole
plans are verified elsewhere, in `paddle_spmd._verify`.
"""
