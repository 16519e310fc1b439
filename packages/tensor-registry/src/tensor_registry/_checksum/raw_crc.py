"""CRC-64/NVME without its initial and final inversions.

This raw CRC is linear: the values of parts can be XORed, and leading zeros make no difference.
"""

from awscrt.checksums import combine_crc64nvme, crc64nvme

START = 2**64 - 1
"""The standard CRC starts from this value, and is XORed with it at the end."""


def extend(value: int, data: memoryview) -> int:
    """Continue the raw CRC `value` over some bytes."""
    return int(crc64nvme(data, value ^ START)) ^ START


def skip(value: int, zeros: int) -> int:
    """Continue the raw CRC `value` over `zeros` zero bytes, in logarithmic time."""
    return int(combine_crc64nvme(value, 0, zeros))
