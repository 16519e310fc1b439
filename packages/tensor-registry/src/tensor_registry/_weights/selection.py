"""The patterns that users pass as `include` and `exclude`, for weights."""

from collections.abc import Collection

from tensor_registry._scan.exclusion import NO_MATCH, Exclusion, Patterns


class Selection:
    """Contains the names that `include` matches, if it is given, and that `exclude` does not."""

    def __init__(self, include: Patterns | None = None, exclude: Patterns = ()) -> None:
        self.include = None if include is None else Exclusion(include, "include")
        self.exclude = Exclusion(exclude)
        self._known: dict[str, bool] = {}

    def __contains__(self, name: str) -> bool:
        if self.include is None and not self.exclude:
            return True
        if (answer := self._known.get(name)) is None:
            is_included = self.include is None or self.include.matches_within(name)
            answer = self._known[name] = is_included and not self.exclude.matches_within(name)
        return answer

    def doubts(self, names: Collection[str]) -> dict[str, str]:
        """Return the patterns that match none of the names."""
        unmatched = self.include.unmatched(names) if self.include else []
        return dict.fromkeys(unmatched + self.exclude.unmatched(names), NO_MATCH)
