"""Parses the commands' options. Each function raises ValueError for a user's mistake."""

import ast
import re
from math import lcm, prod
from typing import Any, Literal

Shape = tuple[int, ...]

SHAPES = "101x256,67x130,101,1x64"
MAX_ELEMENTS, MAX_RANKS = 1 << 22, 16

_SHRINK_ABOVE, _BLOCK = 1 << 16, 256


def expand_gather(words: list[str], stop_at_program: bool) -> list[str]:
    """Rewrite `--gather MODE` and `--gather=MODE` as flags. A program's own words are kept."""
    flags = {"owner": ["--owner"], "true": ["--gather"], "false": []}
    result, rest = [], list(words)
    while rest and rest[0] != "--" and (rest[0].startswith("-") or not stop_at_program):
        name, equals, value = (word := rest.pop(0)).partition("=")
        if word == "--gather" and rest and rest[0].lower() in flags:
            result += flags[rest.pop(0).lower()]
        elif name == "--gather" and equals and value.lower() in flags:
            result += flags[value.lower()]
        else:
            result.append(word)
    return result + rest


def gather_mode(gather: bool, owner: bool) -> bool | Literal["owner"]:
    if gather and owner:
        raise ValueError("give --gather or --gather owner, not both")
    return "owner" if owner else gather


def parse_shapes(text: str) -> list[Shape]:
    """Parse shapes such as "101x256, 7" or "(101, 256), (7,)"."""
    text = re.sub(r"[(\[]([\d\s,]*)[)\]]", _join_sizes, text)
    shapes = []
    for item in re.findall(r"[^\s,;()\[\]]+", re.sub(r"\s*[xX*\u00d7]\s*", "x", text)):
        if not re.fullmatch(r"[1-9][0-9]{0,9}(x[1-9][0-9]{0,9}){0,7}", item):
            raise ValueError(f"{item!r} is not a shape. Write shapes as in {SHAPES}")
        shapes.append(tuple(map(int, item.split("x"))))
    if not shapes:
        raise ValueError(f"give at least one shape, as in {SHAPES}")
    return shapes


def _join_sizes(bracketed: re.Match[str]) -> str:
    """Rewrite "(101, 256)" as " 101x256 "."""
    sizes = re.findall("[0-9]+", bracketed[1])
    return f" {'x'.join(sizes)} "


def parse_world_sizes(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,6})\s*(?:[,;:\s]|to|->)\s*([0-9]{1,6})\s*", text)
    if not found or not all(1 <= int(size) <= MAX_RANKS for size in found.groups()):
        raise ValueError(f"give two world sizes from 1 to {MAX_RANKS}, as in 2,3, not {text!r}")
    return int(found[1]), int(found[2])


def parse_arguments(texts: list[str]) -> dict[str, Any]:
    """Parse arguments such as "lr=1e-3". A value that is not a literal is taken as a string."""
    arguments = {}
    for text in texts:
        name, equals, value = map(str.strip, text.partition("="))
        if not (equals and name.isidentifier()):
            raise ValueError(f"{text!r} is not an argument. Write it as in --arg lr=1e-3")
        words = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}
        try:
            arguments[name] = (
                words[value.lower()] if value.lower() in words else ast.literal_eval(value)
            )
        except (ValueError, SyntaxError, MemoryError, RecursionError):
            arguments[name] = value
    return arguments


def shrink(shapes: list[Shape], world_sizes: tuple[int, int]) -> list[Shape]:
    """Make large shapes small, and drop duplicates.

    A shrunk shape keeps its remainders: of its rows among the ranks, and of its columns in blocks.
    """
    periods = [8 * lcm(*world_sizes)] + [_BLOCK] * 7
    small = [
        shape
        if prod(shape) <= _SHRINK_ABOVE
        else tuple(min(n, period + n % period) for n, period in zip(shape, periods, strict=False))
        for shape in shapes
    ]
    small = list(dict.fromkeys(small))
    if sum(map(prod, small)) > MAX_ELEMENTS:
        raise ValueError(
            f"the shapes have over {MAX_ELEMENTS:,} elements. Give fewer, by --shapes."
        )
    return small
