"""The log format. `docs/step-timer-formats.md` describes it.

A line is a JSON object, or records in base64. Every record is a kind byte and a float64, which
makes 12 characters. A step is therefore cheap to write, and a whole file decodes in one call.
"""

import sys
from array import array

FORMAT, VERSION = "step-timer log", 1
SUFFIX = ".steps"
RECORD_BYTES, RECORD_CHARACTERS = 9, 12

# An event is a time, which ends the interval that its kind names.
STEP = 0
"""This kind ends a step. The interval belongs to `other`."""
PENDING = 1
"""A section interrupted this interval, which belongs to the next mark's phase."""
FIRST_NAME, MAX_NAMES = 2, 62
SECTION = 64
"""This offset is added to a name's kind for an interval inside a section."""

# Every line starts with these two records.
STEPS_BEFORE, TIME_BEFORE = 128, 129

DEVICE = 130
"""The device's seconds since the previous event. A line has one for each event, or none."""

COUNTS = {"tokens": 131, "padded_tokens": 132, "samples": 133}
"""A line has one of each count for each step, or none. NaN means not measured."""

PAUSES = {"gc": 134, "compile": 135}
"""Pairs of a start and an end. A pause's time is subtracted from the interval that contains it."""


def pack(kinds: bytes | bytearray, values: "array[float]") -> bytearray:
    """Interleave kinds and values into little-endian records."""
    if sys.byteorder == "big":
        values.byteswap()
    records, data = bytearray(RECORD_BYTES * len(kinds)), values.tobytes()
    records[::RECORD_BYTES] = kinds
    for byte in range(8):
        records[1 + byte :: RECORD_BYTES] = data[byte::8]
    return records
