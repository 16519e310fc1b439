"""Dense tensors as memory: where their elements are, and how to read and write their bytes.

This layer also splits composite tensors into dense ones, chooses the device for a collective, and
does all waiting for devices.
"""
