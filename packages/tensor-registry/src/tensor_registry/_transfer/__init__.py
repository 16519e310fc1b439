"""What every kind of copy does to its target, apart from moving the bytes.

This layer checks that an exact copy is possible before the first write, and verifies it afterwards.
"""
