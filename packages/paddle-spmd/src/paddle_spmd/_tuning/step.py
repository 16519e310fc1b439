"""Adds up the layers to a training step: the pipeline, the gradients and the optimizer."""

from collections import Counter, defaultdict
from itertools import accumulate
from typing import NamedTuple

from paddle_spmd._planning.cluster import Cluster, exposed_seconds, group_seconds
from paddle_spmd._planning.results import Memory
from paddle_spmd._tuning.layers import FLOAT, HALF, Call, Parts, price_parts
from paddle_spmd._tuning.layout import Layout, chunk_layers, group
from paddle_spmd._tuning.model_spec import ModelSpec

KINDS = "tp", "pp", "dp", "cp", "ep"
_OPTIMIZER_BYTES = 3 * FLOAT
"""AdamW's two moments, and the float32 copy of a weight."""


class Job(NamedTuple):
    """Everything about a training job but its layout."""

    model: ModelSpec
    cluster: Cluster
    global_batch: int
    seq_len: int


class StepCost(NamedTuple):
    """A step's time on the slowest stage, and its memory on the fullest."""

    compute: float
    communication: dict[str, float]
    bubble: float
    calls: Counter[Call]
    memory: Memory
    paddleformers_bytes: int
    """The peak memory with the activations that PaddleFormers keeps in addition."""
    stage_layers: tuple[int, ...]


class _Contents(NamedTuple):
    """What a stage holds. Stages with the same contents take the same time."""

    dense: int
    sparse: int
    is_first: bool
    is_last: bool


class _Stage:
    """One stage's costs: `compute` and `blocking` for a micro-batch, and the rest for a step."""

    def __init__(self, job: Job, layout: Layout, parts: Parts, contents: _Contents) -> None:
        self._job, self._layout = job, layout
        self._micro_batches = job.global_batch // (layout.dp * layout.micro_batch)
        self._gradient_bytes = FLOAT if layout.fp32_gradients else HALF
        self._layers = [(parts.dense, contents.dense), (parts.sparse, contents.sparse)]
        self._parts = [(part, count) for part, count in self._layers if count]
        if contents.is_first:
            self._parts.append((parts.embedding, 1))
        if contents.is_last:
            self._parts.append((parts.head, 1))
        self.calls: Counter[Call] = Counter()
        self.compute = sum(part.seconds * count for part, count in self._parts)
        self.blocking = self._price_blocking(contents)
        self.seconds = self.compute + sum(self.blocking.values())

        self._local = {
            "dp": sum(part.parameters * count for part, count in self._parts),
            "expert_dp": sum(part.expert_parameters * count for part, count in self._parts),
        }
        self._shard = sum(size / group(layout, name).size for name, size in self._local.items())
        self.state = self._state_bytes()
        self.update = self._price_update()
        self.synchronization = self._price_replicas()
        if job.model.tied and contents.is_first != contents.is_last:
            size = int(parts.embedding.parameters * self._gradient_bytes)
            ends = group(layout, "pp")
            ends = ends._replace(size=2, stride=ends.stride * layout.pp // 2)
            self.calls["pp", "all_reduce", size] += 1
            self.tied = group_seconds(job.cluster, "all_reduce", size, ends)
        else:
            self.tied = 0.0

    def _price_blocking(self, contents: _Contents) -> dict[str, float]:
        """Price the collectives of activations, which the computation waits for."""
        job, layout = self._job, self._layout
        calls: Counter[Call] = Counter()
        for part, count in self._parts:
            for call, times in part.calls.items():
                calls[call] += times * count
        if layout.pp > 1:  # each device of a stage sends its own part of the tensor
            tokens = layout.micro_batch * job.seq_len // layout.cp
            sends = 2 * layout.vpp - contents.is_first - contents.is_last
            calls["pp", "send", HALF * tokens * job.model.hidden_size // layout.tp] = sends
        seconds = dict.fromkeys(KINDS, 0.0)
        for call, times in calls.items():
            name, kind, size = call
            seconds[name] += times * group_seconds(job.cluster, kind, size, group(layout, name))
            self.calls[call] += times * self._micro_batches
        seconds["tp"] -= sum(part.hidden_seconds * count for part, count in self._parts)
        return seconds

    def _held(self, stage: int) -> float:
        """Count the parameters whose state is on a device, if this ZeRO stage shards that state."""
        return self._shard if self._layout.zero >= stage else sum(self._local.values())

    def _state_bytes(self) -> tuple[float, float, float]:
        weights, gradients = HALF * self._held(3), self._gradient_bytes * self._held(2)
        if self._shard < sum(self._local.values()):
            largest = max(part.parameters + part.expert_parameters for part, _ in self._parts)
            if self._layout.zero >= 2:  # one layer's gradient, before it is scattered
                gradients += self._gradient_bytes * largest
            if self._layout.zero == 3:  # the running layer, and the one that is prefetched
                weights += 2 * HALF * largest
        return weights, gradients, _OPTIMIZER_BYTES * self._held(1)

    def _price_update(self) -> float:
        """Price AdamW, and the adding up of the micro-batches' gradients."""
        update = self._held(1) * (2 * _OPTIMIZER_BYTES + HALF + 2 * self._gradient_bytes)
        accumulation = (self._micro_batches - 1) * self._held(2) * 2 * self._gradient_bytes
        return self._job.cluster.op_seconds(0, HALF, update + accumulation)

    def _price_replicas(self) -> float:
        """Price the part of the replicas' collectives that computation does not hide."""
        layout, cluster, passes = self._layout, self._job.cluster, self._micro_batches
        seconds: dict[str, float] = defaultdict(float)
        for name, parameters in self._local.items():
            replicas = group(layout, name)
            if not parameters or replicas.size == 1:
                continue
            gradients = int(parameters * self._gradient_bytes)
            shard = int(parameters * HALF / replicas.size)
            calls = {
                0: [("all_reduce", gradients, 1)],
                1: [("reduce_scatter", gradients, 1), ("all_gather", shard, 1)],
                2: [("reduce_scatter", gradients, passes), ("all_gather", shard, 1)],
                3: [("reduce_scatter", gradients, passes), ("all_gather", shard, 2 * passes)],
            }[layout.zero]
            buckets = sum(count for _, count in self._parts)  # one for each layer
            for kind, size, times in calls:
                self.calls["dp", kind, size // buckets] += times * buckets
                each = group_seconds(cluster, kind, size / buckets, replicas, is_bucketed=True)
                seconds[kind] += times * buckets * each
        if layout.zero >= 2:
            return exposed_seconds(cluster, sum(seconds.values()), passes * self.compute)
        # Gradients are complete only in the last backward pass, and a pipeline reduces them later.
        window = self.compute * 2 / 3 if layout.pp == 1 else 0.0
        reduction = seconds["all_reduce"] + seconds["reduce_scatter"]
        return exposed_seconds(cluster, reduction, window) + seconds["all_gather"]

    def activation_bytes(self, in_flight: float) -> tuple[float, float]:
        """Return the peak of the activations, and what PaddleFormers adds to it."""
        kept = sum(part.kept * count for part, count in self._parts)
        added = sum(part.kept_by_paddleformers * count for part, count in self._layers)
        working = max((part.working for part, _ in self._parts), default=0)
        return in_flight * kept + working, in_flight * added


class StepPricer:
    """Prices layouts of one job. Layouts with the same local shapes share their layers' costs."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.flops_per_token = job.model.flops_per_token(job.seq_len)
        self._parts: dict[tuple[object, ...], Parts] = {}
        self._contents: dict[tuple[int, int], list[_Contents]] = {}

    def price(self, layout: Layout) -> StepCost:
        job, parts = self.job, self._parts_of(layout)
        passes = job.global_batch // (layout.dp * layout.micro_batch)
        contents = self._contents_of(layout)
        distinct = {item: _Stage(job, layout, parts, item) for item in dict.fromkeys(contents)}
        stages = [distinct[item] for item in contents]

        # The slowest stage sets the pace. It idles while the first and last micro-batch cross the
        # others, and interleaving shortens each crossing to that of a chunk.
        slowest = max(stages, key=lambda stage: stage.seconds)
        bubble = (sum(stage.seconds for stage in stages) - slowest.seconds) / layout.vpp
        communication = {kind: passes * seconds for kind, seconds in slowest.blocking.items()}
        communication["dp"] = max(stage.synchronization for stage in distinct.values())
        communication["pp"] += stages[0].tied

        peaks = []
        for item, stage in distinct.items():  # of equal stages, the earliest holds the most
            in_flight = _in_flight(layout, contents.index(item), passes)
            activations, added = stage.activation_bytes(in_flight)
            peaks.append((Memory(*map(round, (*stage.state, activations))), round(added)))
        return StepCost(
            compute=passes * slowest.compute + max(stage.update for stage in distinct.values()),
            communication=communication,
            bubble=max(bubble, 0.0),
            calls=slowest.calls,
            memory=max((memory for memory, _ in peaks), key=sum),
            paddleformers_bytes=max(sum(memory) + added for memory, added in peaks),
            stage_layers=tuple(item.dense + item.sparse for item in contents),
        )

    def _parts_of(self, layout: Layout) -> Parts:
        key = (
            *(layout.tp, layout.cp, layout.ep, layout.pp > 1, layout.micro_batch),
            *(layout.sequence_parallel, layout.recompute, layout.flash_attention),
        )
        if key not in self._parts:
            job = self.job
            self._parts[key] = price_parts(job.model, layout, job.cluster, job.seq_len)
        return self._parts[key]

    def _contents_of(self, layout: Layout) -> list[_Contents]:
        model, pp = self.job.model, layout.pp
        if (pp, layout.vpp) not in self._contents:
            sizes, has_experts = chunk_layers(model.layers, pp, layout.vpp), {*model.expert_layers}
            sparse = [
                len(has_experts.intersection(range(end - size, end)))
                for size, end in zip(sizes, accumulate(sizes), strict=True)
            ]
            self._contents[pp, layout.vpp] = [
                _Contents(
                    dense=sum(sizes[stage::pp]) - sum(sparse[stage::pp]),
                    sparse=sum(sparse[stage::pp]),
                    is_first=stage == 0,
                    is_last=stage == pp - 1,
                )
                for stage in range(pp)
            ]
        return self._contents[pp, layout.vpp]


def _in_flight(layout: Layout, stage: int, micro_batches: int) -> float:
    """Return the most micro-batches whose activations a stage holds, under fleet's schedules."""
    pp, vpp = layout.pp, layout.vpp
    if vpp == 1:
        return min(pp - stage, micro_batches)
    if micro_batches < 2 * pp:  # all the forward passes come first
        return micro_batches
    return (2 * (pp - stage - 1) + (vpp - 1) * pp + 1) / vpp
