"""The Triton kernel that shortens a message and keeps its CRC-64/NVME. Importing it needs Triton.

Lay the message out in rows of `width` 32-bit words. It is then a polynomial in `y = x^(32 * width)`
whose coefficients are rows. Modulo the CRC's polynomial, `x^165` is a root of a polynomial with
only 21 terms, and over GF(2) so is each of its repeated squares. So where `width` is 165 times a
power of two, a row may be dropped by XORing it into 20 of the next 64, and the CRC stays the same.

A thread does that down one column, with 64 rows in registers. That takes ten three-input XORs for
each word, and no table, shift or exchange between threads. What is left is 64 rows.
"""

# Triton's language is not typed Python.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, assignment, misc"

import torch
import triton
import triton.language as tl

_MIN_WIDTH = 165
_MAX_WIDTH = _MIN_WIDTH << 9  # enough columns to keep every multiprocessor's loads in flight
_SHRINKAGE = 16  # per pass: more would leave too few columns, and less would need more passes

LANES = 128
ROWS = tl.constexpr(64)


# Every call uses the same compiled kernel, so checking one call covers the others.
@triton.jit(do_not_specialize=["words", "out", "count", "width"])
def fold(words, out, count, width, LANES: tl.constexpr):
    """Divide `count` words, with zeros in front to make whole blocks, and store the remainder."""
    # Spare lanes repeat the last column.
    column = tl.minimum(tl.program_id(0) * LANES + tl.arange(0, LANES), width - 1)
    blocks = (count - 1) // (ROWS * width) + 1
    index = count - blocks * ROWS * width + column
    zeros = ()
    for _ in tl.static_range(ROWS):
        zeros += (column * 0,)
    quotient = zeros
    while blocks > 0:
        for _ in tl.static_range(ROWS):
            quotient = _append(quotient, _carry(quotient) ^ tl.load(words + index, index >= 0, 0))
            index += width
        blocks -= 1
    # The last 64 rows are the remainder, once their carries into each other are undone.
    earlier = zeros
    for row in tl.static_range(ROWS):
        tl.store(out + (column + row * width), _carry(earlier) ^ quotient[row])
        earlier = _append(earlier, quotient[row])


@triton.jit
def _carry(r):
    """Return what the latest 64 rows add to the next. Indices are the polynomial's exponents."""
    low = r[0] ^ r[1] ^ r[9] ^ r[10] ^ r[11] ^ r[18] ^ r[19] ^ r[21] ^ r[24] ^ r[28]
    return low ^ r[31] ^ r[32] ^ r[41] ^ r[46] ^ r[47] ^ r[48] ^ r[51] ^ r[57] ^ r[58] ^ r[62]


@triton.jit
def _append(rows, row):
    return rows[1:] + (row,)  # noqa: RUF005 (Triton cannot unpack)


def shorten(data: torch.Tensor, limit: int) -> torch.Tensor:
    """Return at most `limit` bytes that have the same raw CRC as `data`.

    `data` is a word-aligned vector of at most 2 GiB. `limit` must be at least 42,243, which is 64
    of the narrowest rows and three odd bytes.
    """
    word_bytes = len(data) // 4 * 4
    words, rest = data[:word_bytes].view(torch.int32), data[word_bytes:]
    while words.nbytes + len(rest) > limit:
        width = _MIN_WIDTH
        while width < _MAX_WIDTH and 2 * width * ROWS.value * _SHRINKAGE <= len(words):
            width *= 2
        out = words.new_empty(ROWS.value * width)
        with torch.cuda.device_of(words):  # Triton launches on the current device
            grid = (triton.cdiv(width, LANES),)
            # There are no floats to fuse, but Triton 3.9 warns unless it is told.
            fold[grid](words, out, len(words), width, LANES, enable_fp_fusion=False)
        words = out
    return torch.cat([words.view(torch.uint8), rest]) if len(rest) else words.view(torch.uint8)
