"""Rules by name. A rule is a function from an op's arguments to its description."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, TypeVar

from paddle_spmd._inference.description import Description
from paddle_spmd._inference.operation import Operation
from paddle_spmd._inference.policy import Policy
from paddle_spmd._sharding import Shape

Describe = TypeVar("Describe", bound=Callable[..., Description])


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    function: Callable[..., Description]
    policy: Policy
    backward_policy: Policy
    tensors: tuple[str, ...]
    lists: frozenset[str]
    """The tensor parameters that take a list."""
    attributes: tuple[str, ...]
    annotations: Mapping[str, object]
    """Of each attribute."""

    @property
    def takes_outputs(self) -> bool:
        """A rule for any op has to be shown the outputs too."""
        return "outputs" in self.lists

    def bind(self, tensors: Sequence[Any], /, *attributes: Any, **keywords: Any) -> Operation:
        """A tensor is given as its shape, a list of them as a list, and an absent one as `()`."""
        shapes: list[Shape] = []
        for name, tensor in zip(self.tensors, tensors, strict=True):
            if name not in self.lists:
                shapes.append(tensor)
            elif name != "outputs":
                shapes += tensor
        try:
            description = self.function(*tensors, *attributes, **keywords)
        except (TypeError, ValueError, IndexError) as error:
            cause = str(error).removeprefix(f"{self.function.__qualname__}() ")
            raise ValueError(f"{self.name}: {cause}") from error
        if not isinstance(description, Description):
            raise ValueError(f"{self.name}: the rule gave {description!r}, not a Description")
        if list(map(len, shapes)) != list(map(len, description.inputs)):
            raise ValueError(
                f"{self.name}: the rule describes the inputs {description.inputs}, which do not "
                f"fit the shapes {list(map(list, shapes))}"
            )
        return Operation(description, shapes)

    def labels(self, tensors: Sequence[Any]) -> list[str]:
        """A name for each tensor, for messages."""
        labels = []
        for name, tensor in zip(self.tensors, tensors, strict=True):
            is_list = name in self.lists
            labels += [f"{name}[{index}]" for index in range(len(tensor))] if is_list else [name]
        return labels


RULES: dict[str, Rule] = {}
_DEFAULT_POLICY = Policy()


def rule(
    names: str, policy: Policy = _DEFAULT_POLICY, *, backward: Policy | None = None
) -> Callable[[Describe], Describe]:
    """Register a function as the rule of the ops in `names`, which are separated by white space.

    It takes the op's arguments in Paddle's order and by Paddle's names, and gives a `Description`.
    The tensors come as shapes, before a `/`. One that is annotated as a `Sequence` or `list` is a
    list of tensors. It raises `ValueError` for arguments that the op does not take. A later rule
    replaces an earlier one.

    Args:
        names: The ops.
        policy: How to choose where the operands' shardings disagree.
        backward: The same for backward inference. By default it is `policy`, heeding every output
            and passing no partial value.
    """
    backward = backward or replace(policy, heeds=None, passes=False)

    def register(function: Describe) -> Describe:
        parameters = inspect.signature(function).parameters.values()
        tensors = [p for p in parameters if p.kind is p.POSITIONAL_ONLY]
        if not tensors:
            raise ValueError(
                f"the rule for {names.strip()} must take its tensors before a `/`, as in "
                "`def softmax(x, /, axis)`"
            )
        lists = frozenset(p.name for p in tensors if _is_list(p.annotation))
        attributes = {p.name: p.annotation for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}
        signature = tuple(p.name for p in tensors), lists, tuple(attributes), attributes
        for name in names.split():
            RULES[name] = Rule(name, function, policy, backward, *signature)
        return function

    return register


def _is_list(annotation: Any) -> bool:
    """Also under `from __future__ import annotations`, where it is text."""
    text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    return text.partition("[")[0].rpartition(".")[2].lower() in ("sequence", "list")


def find_rule(name: str) -> Rule:
    if name not in RULES:
        close = get_close_matches(str(name), RULES)
        hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise ValueError(f"there is no sharding rule for {name!r}.{hint}")
    return RULES[name]
