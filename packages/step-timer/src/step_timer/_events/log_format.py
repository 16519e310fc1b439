"""The log format. `docs/step-timer-formats.md` describes it.

A line is a JSON object, or records in base64. Every record is a kind byte and a float64, which
makes 12 characters. So a step is cheap to write, and a whole file decodes in one call.
"""

import sys
from array import array

FORMAT, VERSION = "step-timer log", 1
SUFFIX = ".steps"
RECORD_BYTES, RECORD_CHARACTERS = 9, 12

# An event is a time, which ends the interval that its kind names.
STEP = 0
"""Ends a step. The interval is `other`."""
PENDING = 1
"""The interval belongs to the next mark: a section has interrupted it."""
FIRST_NAME, MAX_NAMES = 2, 62
SECTION = 64
"""Added to a name's kind, for an interval in a section."""

# Every line starts with these two.
STEPS_BEFORE, TIME_BEFORE = 128, 129

DEVICE = 130
"""One for each event of the line, or none: the seconds since the event before, on the device."""

COUNTS = {"tokens": 131, "padded_tokens": 132, "samples": 133}
"""Of each, one for each step of the line, or none. NaN was not measured."""

PAUSES = {"gc": 134, "compile": 135}
"""Pairs of a start and an end, which take their time from the interval that they fall in."""


def pack(kinds: bytes | bytearray, values: "array[float]") -> bytearray:
    if sys.byteorder == "big":
        values.byteswap()
    records, data = bytearray(RECORD_BYTES * len(kinds)), values.tobytes()
    records[::RECORD_BYTES] = kinds
    for byte in range(8):
        records[1 + byte :: RECORD_BYTES] = data[byte::8]
    return records
