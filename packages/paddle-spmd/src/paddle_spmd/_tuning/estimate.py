"""Estimates one layout's time and memory, and calibrates a cluster to a measured time."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import isfinite, sqrt
from numbers import Real
from typing import Any, NamedTuple

from paddle_spmd._planning.cluster import Cluster, as_cluster
from paddle_spmd._planning.results import Memory
from paddle_spmd._tuning import settings
from paddle_spmd._tuning.layout import Layout, obstacle, whole_number
from paddle_spmd._tuning.model_spec import ModelSpec
from paddle_spmd._tuning.step import Job, StepCost, StepPricer

_MAX_CORRECTION = 1000.0
"""How far `calibrate` may scale the devices' speed, in either direction."""


class Traffic(NamedTuple):
    """All the collectives of one kind that a device runs for one parallelism, in a step.

    Attributes:
        parallelism: `tp`, `pp`, `dp`, `cp` or `ep`.
        kind: `all_reduce`, `reduce_scatter`, `all_gather`, `all_to_all` or `send`.
        calls: How many there are.
        bytes: The total size of the device's inputs to them.
    """

    parallelism: str
    kind: str
    calls: int
    bytes: int


@dataclass(frozen=True, repr=False)
class Estimate:
    """The predicted time and memory of a training step. `estimate` and `tune` return these.

    `seconds` is the sum of `compute_seconds`, `communication_seconds` and `bubble_seconds`.

    Attributes:
        layout: The layout that was estimated.
        seconds: The time of a step.
        memory_bytes: The peak memory of the fullest device.
        mfu: The model's FLOPs per second, as a share of the devices' peak.
        tokens_per_s: The throughput of the whole job.
        compute_seconds: The slowest stage's kernels, with recomputation and the optimizer.
        communication_seconds: The communication that computation does not hide, for each of `tp`,
            `pp`, `dp`, `cp` and `ep`.
        bubble_seconds: The time for which the slowest stage waits for the others.
        memory: `memory_bytes`, split into weights, gradients, optimizer and activations.
        fits: Whether `memory_bytes` is within the cluster's `memory_bytes`.
        stage_layers: The number of layers on each pipeline stage.
        warnings: Why Paddle or PaddleFormers would not run the layout as it is modelled.
    """

    layout: Layout
    seconds: float
    memory_bytes: int
    mfu: float
    tokens_per_s: float
    compute_seconds: float
    communication_seconds: Mapping[str, float]
    bubble_seconds: float
    memory: Memory
    fits: bool
    stage_layers: tuple[int, ...]
    warnings: tuple[str, ...]
    _job: Job
    _cost: StepCost = field(compare=False)

    @property
    def traffic(self) -> list[Traffic]:
        """The collectives of one device of the slowest stage, whether hidden or not."""
        calls: Counter[tuple[str, str]] = Counter()
        sizes: Counter[tuple[str, str]] = Counter()
        for (parallelism, kind, size), count in self._cost.calls.items():
            calls[parallelism, kind] += count
            sizes[parallelism, kind] += count * size
        return [Traffic(*key, count, sizes[key]) for key, count in sorted(calls.items())]

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What the estimate had to assume or leave out, as sentences."""
        return tuple(self._assumptions())

    def _assumptions(self) -> Iterator[str]:
        model = self._job.model
        yield from model.omissions
        if model.expert_layers:
            yield "Routing is balanced, and a device runs its experts in one grouped product."
        if self._cost.paddleformers_bytes > self.memory_bytes:
            yield (
                "PaddleFormers keeps more activations than Megatron, whose memory is modelled, and "
                f"needs about {self._cost.paddleformers_bytes / 1e9:.1f} GB a device."
            )
        if not self.layout.fp32_gradients:
            yield "Gradients are accumulated in 16 bits. fp32_gradients is more exact, and larger."
        if not settings.can_clip(self.layout):
            yield (
                "The settings turn gradient clipping off, since PaddleFormers' trainer crashes if "
                "it clips 16-bit gradients in this layout."
            )
        yield "Loading data, saving checkpoints and waiting for stragglers take no time."

    @property
    def trainer_arguments(self) -> dict[str, Any]:
        """The layout as keywords of PaddleFormers' `TrainingArguments`."""
        return settings.trainer_arguments(self.layout, self._job.global_batch)

    @property
    def model_arguments(self) -> dict[str, Any]:
        """The rest of the layout, which PaddleFormers takes as attributes of the model's config."""
        return settings.model_arguments(self._job.model, self.layout)

    @property
    def hybrid_configs(self) -> dict[str, Any]:
        """The layout's degrees, for `fleet.DistributedStrategy.hybrid_configs`."""
        return settings.hybrid_configs(self.layout)

    def __repr__(self) -> str:
        return (
            f"<Estimate of {self.layout}: {self.seconds:.3g} s, {self.memory_bytes / 1e9:.1f} GB a "
            f"device{'' if self.fits else ' (does not fit)'}, MFU {self.mfu:.0%}>"
        )


def estimate(
    model: ModelSpec, layout: Layout, *, cluster: Cluster | str, global_batch: int, seq_len: int
) -> Estimate:
    """Predict the time and memory of a training step under one layout.

    A layout that is merely bad, because it exceeds the memory or spans nodes with `tp`, gets its
    estimate too. See its `fits` and `warnings`.

    Args:
        model: The model's sizes.
        layout: The degrees of parallelism.
        cluster: The hardware, or the name of a `Cluster.preset`.
        global_batch: The sequences in one optimizer step, over all replicas.
        seq_len: The tokens in a sequence.

    Returns:
        The estimate, with its breakdowns.

    Raises:
        ValueError: The layout is impossible for this model and batch, or an argument is invalid.

    Example:
        ```python
        from paddle_spmd import Layout, ModelSpec, estimate

        config = dict(model_type="gpt2", n_embd=4096, n_head=32, n_layer=32, vocab_size=50304)
        model, job = ModelSpec.from_config(config), dict(cluster="h100", seq_len=2048)
        print(estimate(model, Layout(dp=8), global_batch=64, **job).fits)  # False
        print(estimate(model, Layout(dp=8, zero=1), global_batch=64, **job).fits)  # True
        ```
    """
    job = make_job(model, cluster, global_batch, seq_len)
    if not isinstance(layout, Layout):
        raise ValueError(f"expected a Layout, such as Layout(dp=8, tp=4), not {layout!r}")
    if reason := obstacle(model, layout, job.global_batch, job.seq_len):
        raise ValueError(f"the layout is impossible: {reason}")
    return evaluate(StepPricer(job), layout)


def make_job(model: ModelSpec, cluster: Cluster | str, global_batch: int, seq_len: int) -> Job:
    if not isinstance(model, ModelSpec):
        raise ValueError(
            f"expected a ModelSpec, not {type(model).__name__}. Call ModelSpec.from_config."
        )
    hardware = as_cluster(cluster)
    if hardware.links:
        raise ValueError(
            "a layout has no mesh axes, so the cluster's links for axes do not apply. Set its "
            "link and network instead."
        )
    batch, length = whole_number("global_batch", global_batch), whole_number("seq_len", seq_len)
    return Job(model, hardware, batch, length)


def evaluate(pricer: StepPricer, layout: Layout) -> Estimate:
    """Estimate a layout that is known to be possible."""
    job, cost = pricer.job, pricer.price(layout)
    seconds = cost.compute + sum(cost.communication.values()) + cost.bubble
    tokens_per_s = job.global_batch * job.seq_len / seconds
    peak = layout.devices * (job.cluster.peak_flops or job.cluster.flops)
    memory_bytes, limit = sum(cost.memory), job.cluster.memory_bytes or float("inf")
    warnings = list(settings.objections(job.model, layout))
    if memory_bytes <= limit < cost.paddleformers_bytes:
        warnings.append(
            "PaddleFormers keeps the gathered inputs of sequence-parallel products, and float32 "
            "attention scores, which exceeds the memory."
        )
    return Estimate(
        layout=layout,
        seconds=seconds,
        memory_bytes=memory_bytes,
        mfu=tokens_per_s * pricer.flops_per_token / peak,
        tokens_per_s=tokens_per_s,
        compute_seconds=cost.compute,
        communication_seconds=cost.communication,
        bubble_seconds=cost.bubble,
        memory=cost.memory,
        fits=memory_bytes <= limit,
        stage_layers=cost.stage_layers,
        warnings=tuple(warnings),
        _job=job,
        _cost=cost,
    )


def calibrate(
    model: ModelSpec,
    layout: Layout,
    seconds: float,
    *,
    cluster: Cluster | str,
    global_batch: int,
    seq_len: int,
) -> Cluster:
    """Scale the speed of a cluster's devices, so that one measured step is predicted exactly.

    The links keep their speeds. Measure a layout that spends most of its time computing.

    Args:
        model: The model that was measured.
        layout: The layout that was measured. It may have fewer devices than the job to be planned.
        seconds: The measured time of a step.
        cluster: The hardware to start from, or the name of a `Cluster.preset`.
        global_batch: The sequences in the measured step.
        seq_len: The tokens in a sequence.

    Returns:
        The cluster, for `estimate`, `tune`, `propagate` and `search`.

    Raises:
        ValueError: The time is faster than the devices' peak or their links allow, or an argument
            is invalid, as for `estimate`.

    Example:
        ```python
        from paddle_spmd import Layout, ModelSpec, calibrate, estimate

        config = dict(model_type="gpt2", n_embd=2048, n_head=16, n_layer=24, vocab_size=50304)
        model, job = ModelSpec.from_config(config), dict(global_batch=64, seq_len=2048)
        mine = calibrate(model, Layout(dp=8), 0.8, cluster="h100", **job)
        print(round(estimate(model, Layout(dp=8), cluster=mine, **job).seconds, 3))  # 0.8
        ```
    """
    if not (isinstance(seconds, Real) and isfinite(seconds) and seconds > 0):
        raise ValueError(f"the measured time must be a positive number of seconds, not {seconds!r}")
    start = as_cluster(cluster)

    def scaled(speed: float) -> Cluster:
        return replace(
            start,
            flops=start.flops * speed,
            memory_bandwidth=start.memory_bandwidth * speed,
            launch_seconds=start.launch_seconds / speed,
            peak_flops=start.peak_flops or start.flops,
        )

    def predict(speed: float) -> Estimate:
        return estimate(
            model, layout, cluster=scaled(speed), global_batch=global_batch, seq_len=seq_len
        )

    low, high = 1 / _MAX_CORRECTION, _MAX_CORRECTION
    for _ in range(50):
        middle = sqrt(low * high)
        low, high = (middle, high) if predict(middle).seconds > seconds else (low, middle)
    best = predict(high)
    if abs(best.seconds / seconds - 1) > 1e-6 or (start.peak_flops and best.mfu > 1):
        raise ValueError(
            f"no speed of the devices explains a step of {seconds:g} s, where the model predicts "
            f"{predict(1).seconds:.3g} s. Check the layout and the batch, and that the time is "
            "that of a whole optimizer step, in seconds."
        )
    return scaled(high)
