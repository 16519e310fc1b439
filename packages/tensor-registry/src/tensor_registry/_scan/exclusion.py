"""The patterns that users pass as `exclude`."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from tensor_registry._errors import RegistryError
from tensor_registry._scan.paths import without_wrappers

Patterns = str | Iterable[str]

STEP_START = re.compile(r"[.\[{(]")
NO_MATCH = "this pattern matches nothing. It must match from the start of a name, so try a * first"
_MATCHES_NOTHING = "(?!)"


class Exclusion:
    """Compiled patterns, in which `*` matches any text and every other character is literal."""

    def __init__(self, exclude: Patterns = (), argument: str = "exclude") -> None:
        is_one = isinstance(exclude, str) or not isinstance(exclude, Iterable)
        self.patterns: list[Any] = [exclude] if is_one else list(exclude)
        if not all(isinstance(text, str) for text in self.patterns):
            raise RegistryError(
                f"{argument} takes a pattern such as 'layers.*.cache', or several, not {exclude!r}."
            )
        alternatives = (re.escape(text).replace(r"\*", ".*") for text in self.patterns)
        regex = "|".join(alternatives) or _MATCHES_NOTHING
        self._exactly = re.compile(regex)
        self._as_a_holder = re.compile(rf"(?:{regex}){STEP_START.pattern}")

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def matches(self, path: str) -> bool:
        """Return whether a pattern matches exactly this path."""
        return any(map(self._exactly.fullmatch, {path, without_wrappers(path)}))

    def matches_within(self, path: str) -> bool:
        """Return whether a pattern matches this path or one of its ancestors."""
        return self.matches(path) or self._matches_a_holder(path)

    def matches_outermost(self, path: str) -> bool:
        """Return whether a pattern matches this path and none of its ancestors."""
        return self.matches(path) and not self._matches_a_holder(path)

    def _matches_a_holder(self, path: str) -> bool:
        return any(map(self._as_a_holder.match, {path, without_wrappers(path)}))

    def unmatched(self, paths: Collection[str]) -> list[str]:
        """Return the patterns that match none of the paths, and none of their ancestors."""
        return [
            pattern
            for pattern in self.patterns
            if pattern not in paths and not any(map(Exclusion(pattern).matches_within, paths))
        ]
