"""What the patch needs to know about a kind of optimizer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from torch import Tensor

State = dict[str, Any]
"""One parameter's state, or one parameter group."""


class Adapter:
    """Tells the patch how an optimizer may be stepped, and how its state is laid out.

    Subclass it, and pass the subclass to `register_adapter`. The defaults describe an optimizer
    whose step is correct on DTensors, and whose state is not quantized.

    Args:
        optimizer: The optimizer to describe. `patch` creates the adapter and passes this.

    Example:
        ```python
        import torch
        from torch_optim_patch import Adapter, patch, register_adapter


        class PlainSGD(torch.optim.SGD):
            pass  # stands for an element-wise optimizer whose kernels reject DTensors


        class OnShards(Adapter):
            stepping = "local"


        register_adapter(PlainSGD, OnShards)
        optimizer = patch(PlainSGD(torch.nn.Linear(2, 2).parameters(), momentum=0.9))
        print(list(optimizer.state_dict()["state"][0]))  # ['momentum_buffer']
        ```
    """

    stepping: Literal["distributed", "local", "whole"] = "distributed"
    """What `step` sees: the DTensors, this rank's shards as plain tensors, or full tensors."""

    local_state: bool = False
    """Whether the state is plain tensors for this rank's shard. A "local" step implies that."""

    separately: bool = False
    """Whether a "local" or "whole" step may be run for one parameter at a time."""

    lazy_options: tuple[str, ...] = ()
    """The keys that the first step adds to a parameter group. It is read only with an `outline`."""

    starts_at_zero: bool = False
    """Whether the patch creates the state, as zeros, from the `outline` before the first step.

    Set it if the optimizer would otherwise choose the state's form by the size of the shard.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        """The optimizer that this adapter describes."""
        self.local_state = self.local_state or self.stepping == "local"

    def describe(self, state: State, param: Tensor) -> State:
        """Replace the codes and scales of each quantized moment with a `Quantized`.

        Override it, together with `restore`, for an optimizer with quantized local state.

        Args:
            state: A shallow copy of one parameter's state, which this method may change. It may
                also come from a state dict, so keep any keys that you do not recognize.
            param: The parameter that the state belongs to.

        Returns:
            The state, with a `Quantized` for each quantized moment.

        Example:
            ```python
            import torch
            from torch_optim_patch import Adapter, BlockFormat, Quantized

            LINEAR8 = BlockFormat.from_table("linear8", 64, torch.linspace(-1, 1, 256))


            class Int8(Adapter):
                stepping = "local"

                def describe(self, state, param):
                    if "codes" in state:
                        state["momentum"] = Quantized(state.pop("codes"), state.pop("scales"),
                            LINEAR8)
                    return state

                def restore(self, described, param, group):
                    momentum = described["momentum"]
                    return {"codes": momentum.codes, "scales": momentum.scales}


            param = torch.zeros(64, requires_grad=True)
            adapter = Int8(torch.optim.SGD([param]))
            state = {"codes": torch.zeros(64, dtype=torch.uint8), "scales": torch.ones(1)}
            described = adapter.describe(state, param)
            print(list(described))  # ['momentum']
            print(list(adapter.restore(described, param, {})))  # ['codes', 'scales']
            ```
        """
        return state

    def restore(self, described: State, param: Tensor, group: State) -> State:
        """Undo `describe`, after the patch has converted the state to this rank's shard.

        Args:
            described: One parameter's state, in the form that `describe` returns.
            param: The parameter that the state belongs to.
            group: The options of the parameter's group.

        Returns:
            The state as the optimizer keeps it in `optimizer.state[param]`.
        """
        return described

    def outline(self, param: Tensor, group: State) -> State | None:
        """Declare the keys, shapes and dtypes that a parameter's state has after a step.

        Override it if stepping a clone of the optimizer cannot show them.

        Args:
            param: The parameter. Use its global shape, and not its shard's.
            group: The options of the parameter's group.

        Returns:
            What `describe` would return for the full parameter, with meta tensors for the values.
                The default, None, makes the patch find that by stepping a clone.
        """
        return None

    def padded_length(self, param: Tensor, elements: int) -> int:
        """Choose the length to which a shard is padded for a "local" step.

        Args:
            param: The parameter.
            elements: The number of elements in this rank's shard.

        Returns:
            At least `elements`. If it is more, the step sees a flat vector that ends in zeros.
        """
        return elements

    @contextmanager
    def around_step(self, params: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """Run code before and after a "local" or "whole" step, as a context manager.

        Args:
            params: Maps each plain tensor that the step sees to the real parameter.

        Yields:
            Nothing. The step runs at the `yield`.
        """
        yield
