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
    """A registered rule. `tensors` and `attributes` are the names of its function's parameters."""

    name: str
    function: Callable[..., Description]
    policy: Policy
    backward_policy: Policy
    tensors: tuple[str, ...]
    lists: frozenset[str]
    """The tensor parameters that take a list."""
    attributes: tuple[str, ...]
    annotations: Mapping[str, object]
    """The annotation of each attribute."""

    @property
    def takes_outputs(self) -> bool:
        """Whether the rule is a generic one, which is given the op's outputs too."""
        return "outputs" in self.lists

    def bind(self, tensors: Sequence[Any], /, *attributes: Any, **keywords: Any) -> Operation:
        """Describe the op. A tensor is given as its shape, a list as a list, and absent as `()`."""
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
        """Return a name for each tensor, for use in messages."""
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
    """Register the decorated function as the sharding rule of one or more ops.

    The function takes the op's arguments in Paddle's order and by Paddle's names, and returns a
    `Description`. Its tensors come first, as shapes, before a `/`. A tensor parameter that is
    annotated as a `Sequence` or `list` takes a list of shapes. The function should raise
    `ValueError` for arguments that the op does not accept. A later rule replaces an earlier one of
    the same name.

    Args:
        names: The names of the ops, separated by white space.
        policy: How to choose when the operands' shardings disagree.
        backward: The policy for backward inference. By default it is `policy`, except that it
            considers every output and passes no partial value.

    Returns:
        A decorator, which registers its function and returns it unchanged.

    Raises:
        ValueError: The decorated function has no parameter before a `/`.

    Example:
        ```python
        from paddle_spmd import Mesh
        from paddle_spmd.rules import Description, describe, rule

        @rule("flip")
        def flip(x, /, axis):
            dims = list(range(len(x)))
            return Description([dims], [dims], whole=[dim % len(x) for dim in axis])

        call = describe("flip", (8, 16), axis=[1])
        print(call.forward(Mesh(dp=2, mp=4), [("dp", "mp")]))  # [dp, -] -> [dp, -]
        ```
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
        for name in names.split():
            RULES[name] = Rule(
                name=name,
                function=function,
                policy=policy,
                backward_policy=backward,
                tensors=tuple(p.name for p in tensors),
                lists=lists,
                attributes=tuple(attributes),
                annotations=attributes,
            )
        return function

    return register


def _is_list(annotation: Any) -> bool:
    """Recognize a list annotation, also as the text that postponed evaluation makes of it."""
    text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    return text.partition("[")[0].rpartition(".")[2].lower() in ("sequence", "list")


def find_rule(name: str) -> Rule:
    if name not in RULES:
        close = get_close_matches(str(name), RULES)
        hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise ValueError(f"there is no sharding rule for {name!r}.{hint}")
    return RULES[name]
