"""The patterns that users pass as `exclude`."""

import re
from collections.abc import Iterable
from typing import Any

from tensor_registry._errors import RegistryError

Patterns = str | Iterable[str]

STEP_START = re.compile(r"[.\[{(]")
_MATCHES_NOTHING = "(?!)"


class Exclusion:
    """Compiled patterns, in which `*` matches any text and every other character is literal."""

    def __init__(self, exclude: Patterns = ()) -> None:
        is_one = isinstance(exclude, str) or not isinstance(exclude, Iterable)
        self.patterns: list[Any] = [exclude] if is_one else list(exclude)
        if not all(isinstance(text, str) for text in self.patterns):
            raise RegistryError(
                f"exclude takes a pattern such as 'layers.*.cache', or several, not {exclude!r}."
            )
        alternatives = (re.escape(text).replace(r"\*", ".*") for text in self.patterns)
        regex = "|".join(alternatives) or _MATCHES_NOTHING
        self._exactly = re.compile(regex)
        self._as_a_holder = re.compile(rf"(?:{regex}){STEP_START.pattern}")

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def matches(self, path: str) -> bool:
        """Return whether a pattern matches exactly this path."""
        return self._exactly.fullmatch(path) is not None

    def matches_within(self, path: str) -> bool:
        """Return whether a pattern matches this path or one of its ancestors."""
        return self.matches(path) or self._as_a_holder.match(path) is not None

    def matches_outermost(self, path: str) -> bool:
        """Return whether a pattern matches this path and none of its ancestors."""
        return self.matches(path) and self._as_a_holder.match(path) is None
