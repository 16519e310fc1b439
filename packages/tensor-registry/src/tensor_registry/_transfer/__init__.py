"""What every kind of copy does to its target, apart from moving the bytes.

`Plan` checks that a whole model can be copied exactly, before the first write. It builds on
`Writes`, which does so for any set of tensors, and verifies them afterwards.
"""
