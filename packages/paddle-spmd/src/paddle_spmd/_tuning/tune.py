"""Estimates every sensible layout of a job, and ranks those that fit."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import product
from math import isqrt
from typing import Any, NamedTuple

from paddle_spmd._planning.cluster import Cluster
from paddle_spmd._tuning import settings
from paddle_spmd._tuning.estimate import Estimate, evaluate, make_job
from paddle_spmd._tuning.layout import RECOMPUTE, Layout, obstacle, whole_number
from paddle_spmd._tuning.model_spec import ModelSpec
from paddle_spmd._tuning.step import Job, StepPricer

MAX_DEVICES = 2**17
_MAX_VPP, _MAX_MICRO_BATCH = 8, 64
_MAX_PADDING = 0.1
"""The most empty layers that interleaving is tried with, as a share of the real ones."""
_MIN_CONTEXT = 4096
"""The fewest tokens of a sequence that context parallelism is tried with on each device."""

Pins = Mapping[str, Any]


class Tuning(NamedTuple):
    """The result of a search over layouts."""

    ranked: list[Estimate]
    """The estimates to choose from, fastest first. It is empty if nothing fits."""
    tried: list[Estimate]


def tune(
    model: ModelSpec,
    *,
    devices: int,
    cluster: Cluster | str,
    global_batch: int,
    seq_len: int,
    **pins: Any,
) -> list[Estimate]:
    """Find the layouts that fit on some devices, fastest first.

    Layouts that Paddle or PaddleFormers rules out are left out, unless no other layout fits or has
    the pins. They then have `warnings`.

    Args:
        model: The model's sizes.
        devices: The number of devices, all of which are used.
        cluster: The hardware, or the name of a `Cluster.preset`.
        global_batch: The sequences in one optimizer step, over all replicas.
        seq_len: The tokens in a sequence.
        **pins: Fields of `Layout` that must have a given value, such as `tp=8`. `flash_attention`
            and `fp32_gradients` are never searched, and have their defaults unless pinned.

    Returns:
        The estimates. If nothing fits, the list is empty, and a warning says how many devices
            would do.

    Raises:
        ValueError: No layout is possible with these devices and pins, or an argument is invalid.

    Example:
        ```python
        from paddle_spmd import ModelSpec, tune

        config = dict(model_type="gpt2", n_embd=4096, n_head=32, n_layer=32, vocab_size=50304)
        model = ModelSpec.from_config(config)
        best = tune(model, devices=16, cluster="h100", global_batch=256, seq_len=2048, tp=2)[0]
        print(best.fits, best.hybrid_configs["mp_degree"])  # True 2
        ```
    """
    job = make_job(model, cluster, global_batch, seq_len)
    tuning = run(job, devices, pins)
    if not tuning.ranked:
        warnings.warn(shortfall(job, tuning, devices_that_fit(job, devices, pins)), stacklevel=2)
    return tuning.ranked


def run(job: Job, devices: int, pins: Pins, *, is_exhaustive: bool = False) -> Tuning:
    """`is_exhaustive` also tries the layouts that only one objection of Paddle's rules out."""
    devices = whole_number("devices", devices)
    if devices > MAX_DEVICES:
        raise ValueError(f"devices must be at most {MAX_DEVICES:,}, not {devices:,}")
    _check_pins(pins)
    tuning = _search(StepPricer(job), devices, pins, is_exhaustive)
    if not tuning.tried:
        raise ValueError(_why_impossible(job, devices, pins))
    return tuning


def devices_that_fit(job: Job, devices: int, pins: Pins) -> int | None:
    """Return the first larger count that fits, among the powers of two and their halfway points."""
    pricer, node = StepPricer(job), job.cluster.devices_per_node or 1
    limit = job.cluster.memory_bytes or float("inf")
    least = max(devices + 1, 16 * job.model.parameters / limit)  # for the weights and their state
    counts = sorted(base << power for base in (2, 3) for power in range(MAX_DEVICES.bit_length()))
    for count in counts:
        if least <= count <= MAX_DEVICES and (count <= node or count % node == 0):
            # A micro-batch of 1 needs the least memory, so the larger ones are not tried.
            series = _candidates(job, count, {"micro_batch": 1, **pins})
            if any(evaluate(pricer, layout).fits for layouts in series for layout in layouts):
                return count
    return None


def shortfall(job: Job, tuning: Tuning, enough: int | None) -> str:
    smallest = min(tuning.tried, key=lambda estimate: estimate.memory_bytes)
    remedy = (
        f"It would fit on {enough} devices."
        if enough
        else "More devices would not help: shorten the sequence, or remove pins."
    )
    return (
        f"No layout fits on {smallest.layout.devices} devices of "
        f"{(job.cluster.memory_bytes or 0) / 1e9:.3g} GB. The smallest, {smallest.layout}, needs "
        f"{smallest.memory_bytes / 1e9:.1f} GB a device. {remedy}"
    )


def _search(pricer: StepPricer, devices: int, pins: Pins, is_exhaustive: bool) -> Tuning:
    """Try the layouts that Paddle can run, and then those with ever more objections."""
    job, tried = pricer.job, []
    tiers = defaultdict(list)
    for series in _candidates(job, devices, pins):
        if (first := next(series, None)) is not None:
            tiers[len([*settings.objections(job.model, first)])].append((first, series))
    has_answer = False
    for objections, tier in sorted(tiers.items()):
        if has_answer and not (is_exhaustive and objections == 1):
            break
        for first, larger in tier:
            tried.append(evaluate(pricer, first))
            while tried[-1].fits and (layout := next(larger, None)):
                tried.append(evaluate(pricer, layout))
        has_answer = any(x.fits and len(x.warnings) <= objections for x in tried)
    fitting = [estimate for estimate in tried if estimate.fits]
    fewest = min((len(estimate.warnings) for estimate in fitting), default=0)
    ranked = [estimate for estimate in fitting if len(estimate.warnings) == fewest]
    ranked.sort(key=lambda estimate: (estimate.seconds, estimate.memory_bytes))
    return Tuning(ranked, tried)


def _candidates(job: Job, devices: int, pins: Pins) -> Iterator[Iterator[Layout]]:
    """Yield series of possible layouts. Those of a series differ only in a growing micro-batch."""
    model = job.model

    def options(name: str, free: Sequence[Any]) -> Sequence[Any]:
        return [pins[name]] if name in pins else free

    def series(chosen: dict[str, Any], sizes: Sequence[int]) -> Iterator[Layout]:
        layouts = (Layout(**{**pins, **chosen, "micro_batch": size}) for size in sizes)
        return (x for x in layouts if not obstacle(model, x, job.global_batch, job.seq_len))

    for degrees in _degrees(job, devices, pins):
        dp, tp, pp, cp = (degrees[name] for name in ("dp", "tp", "pp", "cp"))
        sizes = [size for size in _divisors(job.global_batch // dp) if size <= _MAX_MICRO_BATCH]
        interleavings = [
            vpp
            for vpp in range(1, _MAX_VPP + 1)
            if vpp == 1 or (pp > 1 and -model.layers % (pp * vpp) <= model.layers * _MAX_PADDING)
        ]
        spreads = _divisors(model.experts) if model.expert_layers else [1]
        choices = {
            "vpp": options("vpp", interleavings),
            "ep": options("ep", [ep for ep in spreads if devices // pp % ep == 0]),
            "zero": options("zero", [0, 1, 2, 3] if dp * cp > 1 else [0]),
            "sequence_parallel": options("sequence_parallel", [False, True] if tp > 1 else [False]),
            "recompute": options("recompute", RECOMPUTE),
        }
        for values in product(*choices.values()):
            chosen = degrees | dict(zip(choices, values, strict=True))
            if pp > 1 or chosen["vpp"] == 1:
                yield series(chosen, options("micro_batch", sizes))


def _degrees(job: Job, devices: int, pins: Pins) -> Iterator[dict[str, int]]:
    """Yield the ways to factor the devices that suit the model, the batch and the pins."""
    model = job.model
    for tp in _divisors(devices):
        for pp in _divisors(devices // tp):
            for cp in _divisors(devices // (tp * pp)):
                degrees = {"dp": devices // (tp * pp * cp), "tp": tp, "pp": pp, "cp": cp}
                has_pins = all(pins.get(name, size) == size for name, size in degrees.items())
                is_useful = cp == 1 or "cp" in pins or job.seq_len // cp >= _MIN_CONTEXT
                divides = model.heads % tp == 0 and job.global_batch % degrees["dp"] == 0
                if has_pins and is_useful and divides and pp <= model.layers:
                    yield degrees


def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def _check_pins(pins: Pins) -> None:
    names = [field.name for field in fields(Layout)]
    if strays := pins.keys() - set(names):
        raise ValueError(f"{min(strays)!r} cannot be pinned. A layout has: {', '.join(names)}")
    Layout(**{"pp": 2, **pins})  # it checks each value


def _why_impossible(job: Job, devices: int, pins: Pins) -> str:
    pinned = {name: pins[name] for name in ("dp", "tp", "pp", "cp") if name in pins}
    rest = devices / Layout(**pinned).devices
    start = f"no layout of {devices} devices is possible"
    if not rest.is_integer() or (len(pinned) == 4 and rest != 1):
        degrees = " * ".join(f"{name}={size}" for name, size in pinned.items())
        return f"{start}: dp * tp * pp * cp must equal the devices, which {degrees} does not allow"
    # The simplest layout gives the other devices to one free degree.
    order = ("pp", "dp", "tp", "cp") if pins.get("vpp", 1) > 1 else ("dp", "pp", "tp", "cp")
    free = next((name for name in order if name not in pinned), "dp")
    simplest = Layout(**{free: int(rest), **pins})
    reason = obstacle(job.model, simplest, job.global_batch, job.seq_len)
    return f"{start}. For example, {reason or 'the sequence is too short to be split by cp'}."
