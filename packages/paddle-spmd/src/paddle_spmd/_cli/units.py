"""Times and sizes, as people read and type them."""

import re

_ROUNDS_TO_1000 = 999.5
"""From here up, three significant digits would print as `1e+03`, so the next unit is used."""


def seconds(value: float) -> str:
    for unit, scale in ("s", 1), ("ms", 1e3), ("us", 1e6):
        if value * scale >= _ROUNDS_TO_1000 / 1000:
            return f"{value * scale:.3g} {unit}" if value < _ROUNDS_TO_1000 else f"{value:,.0f} s"
    return f"{value * 1e9:.3g} ns"


def size(count: float) -> str:
    for unit in "B", "KiB", "MiB", "GiB":
        if count < _ROUNDS_TO_1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def parse_size(text: str) -> float:
    """Parse a size such as `80GB`, `74.5 GiB`, `8e10` or `1,000,000`. A bare `G` is binary."""
    plain = re.sub(r"(?<=\d)(_|,(?=\d{3}(?!\d)))", "", text.strip().lower())
    if not (found := re.fullmatch(r"(\d*\.?\d+(?:e\+?\d\d?)?)\s*(?:([kmgt])(b|ib|i)?|b)?", plain)):
        raise ValueError(f"a size is bytes, or a number with a unit such as 80GiB, not {text!r}")
    power = " kmgt".index(found[2] or " ")
    return float(found[1]) * (1000.0 if found[3] == "b" else 1024.0) ** power
