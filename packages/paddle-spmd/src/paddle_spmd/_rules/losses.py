"""Classification losses."""

from dataclasses import replace

from paddle_spmd._inference.description import WHOLE, Description, Dim
from paddle_spmd._inference.policy import ELEMENTWISE, Policy
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import expect, expect_at_least, factors, resolve, stretch
from paddle_spmd._sharding import Shape


def _across_classes(logits: Shape, others: list[list[Dim]], loss: list[Dim]) -> Description:
    """Classes shard only evenly: the kernel finds a shard's first class from the shard's size."""
    dims, classes = factors(logits), len(logits) - 1
    return Description(
        [dims, *others], [dims, loss], even={classes: logits[-1]}, exchanged=[classes]
    )


@rule(
    "cross_entropy_with_softmax softmax_with_cross_entropy",
    backward=Policy(heeds=[1, 0], late=True),
)
def cross_entropy(
    input: Shape,
    label: Shape,
    /,
    soft_label: bool = False,
    use_softmax: bool = True,
    numeric_stable_mode: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> Description:
    """The outputs are the softmax and the loss.

    Only hard labels on the last axis have a kernel that communicates across sharded classes.
    """
    expect_at_least("input", input, 1)
    classes = resolve(axis, len(input), "input")
    dims, per_row = factors(input), factors(input, but=[classes])
    if soft_label:
        expect("label", label, input)
        return Description([dims, dims], [dims, per_row], whole=[classes])
    before, after = input[:classes], input[classes + 1 :]
    expect("label", label, [*before, 1, *after], [*before, *after])
    labels = per_row if len(label) == len(input) else [dim for dim in dims if dim != classes]
    if use_softmax and not after:
        return _across_classes(input, [labels], per_row)
    return Description([dims, labels], [dims, per_row], whole=[classes])


@rule("c_softmax_with_cross_entropy")
def parallel_cross_entropy(logits: Shape, label: Shape, /, *_: object) -> Description:
    return cross_entropy(logits, label)


@rule("c_softmax_with_multi_label_cross_entropy")
def parallel_multi_label_cross_entropy(
    logits: Shape,
    label: Shape,
    smooth_weight: Shape,
    /,
    ignore_index: int = -100,
    sum_multi_label_loss: bool = True,
    *_: object,
) -> Description:
    expect_at_least("logits", logits, 1)
    expect("label", label, [*logits[:-1], -1])
    expect("smooth_weight", smooth_weight, label)
    rows = factors(logits[:-1])
    loss = [*rows, WHOLE if sum_multi_label_loss else "label"]
    op = _across_classes(logits, [[*rows, "label"]] * 2, loss)
    return replace(op, whole=["label"]) if sum_multi_label_loss else op


@rule("label_smooth", ELEMENTWISE)
def label_smooth(label: Shape, prior_dist: Shape, /, *_: object) -> Description:
    """Without a prior, the kernel divides by the number of classes that it sees."""
    expect_at_least("label", label, 1)
    expect("prior_dist", prior_dist, label[-1:], [1, label[-1]], [])
    prior = stretch("prior_dist", prior_dist, (1, label[-1]), [WHOLE, len(label) - 1])
    whole = [] if prior_dist else [len(label) - 1]
    return Description([factors(label), prior], [factors(label)], whole=whole)
