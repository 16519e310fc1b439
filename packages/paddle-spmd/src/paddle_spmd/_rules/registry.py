"""Rules by name. A rule is a function from an op's arguments to its description."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, TypeVar

from paddle_spmd._description import Description

Describe = TypeVar("Describe", bound=Callable[..., Description])


@dataclass(frozen=True)
class Rule:
    name: str
    function: Callable[..., Description]
    tensors: tuple[str, ...]
    attributes: tuple[str, ...]

    def describe(self, *arguments: Any, **attributes: Any) -> Description:
        """Each tensor is given as its shape, and an absent one as `()`."""
        try:
            return self.function(*arguments, **attributes)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.name}: {error}") from error


RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Describe], Describe]:
    """Register a function for the ops in `names`, which are separated by white space.

    It takes the op's arguments in Paddle's order and by Paddle's names, the tensors before a `/`.
    """

    def register(function: Describe) -> Describe:
        parameters = inspect.signature(function).parameters.values()
        tensors = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_ONLY)
        attributes = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        for name in names.split():
            RULES[name] = Rule(name, function, tensors, attributes)
        return function

    return register


def find_rule(name: str) -> Rule:
    if name not in RULES:
        close = get_close_matches(name, RULES)
        hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise ValueError(f"there is no sharding rule for {name!r}.{hint}")
    return RULES[name]
