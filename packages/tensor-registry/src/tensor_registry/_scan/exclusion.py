"""The patterns that users pass as `exclude`."""

import re
from collections.abc import Iterable
from typing import Any

from tensor_registry._errors import RegistryError

Patterns = str | Iterable[str]

STEP_START = re.compile(r"[.\[{(]")


class Exclusion:
    """In a pattern, `*` matches any text, and every other character stands for itself."""

    def __init__(self, exclude: Patterns = ()) -> None:
        is_one = isinstance(exclude, str) or not isinstance(exclude, Iterable)
        self.patterns: list[Any] = [exclude] if is_one else list(exclude)
        if not all(isinstance(text, str) for text in self.patterns):
            raise RegistryError(
                f"exclude takes a pattern such as 'layers.*.cache', or several, not {exclude!r}."
            )
        regex = "|".join(re.escape(text).replace(r"\*", ".*") for text in self.patterns) or "(?!)"
        self._exactly = re.compile(regex)
        self._as_a_holder = re.compile(rf"(?:{regex}){STEP_START.pattern}")

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def matches(self, path: str) -> bool:
        return self._exactly.fullmatch(path) is not None

    def matches_within(self, path: str) -> bool:
        """Whether it names the path, or an object on the way to it."""
        return self.matches(path) or self._as_a_holder.match(path) is not None

    def matches_outermost(self, path: str) -> bool:
        """Whether it names the path, and no object on the way to it."""
        return self.matches(path) and self._as_a_holder.match(path) is None
