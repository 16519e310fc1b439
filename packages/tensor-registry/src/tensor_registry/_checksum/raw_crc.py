"""CRC-64/NVME without its first and last inversions.

It is then linear: the values of parts can be XORed, and zeros in front make no difference.
"""

from awscrt.checksums import combine_crc64nvme, crc64nvme

START = 2**64 - 1
"""The CRC proper starts from this value, and is XORed with it at the end."""


def extend(value: int, data: memoryview) -> int:
    return int(crc64nvme(data, value ^ START)) ^ START


def skip(value: int, zeros: int) -> int:
    """Extend it over so many zero bytes, in logarithmic time."""
    return int(combine_crc64nvme(value, 0, zeros))
