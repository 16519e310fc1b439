"""Lists the ways in which each part of a graph can run, as tables like those of a database.

A table's rows are alternatives, and its columns hold the shardings of some values in each
alternative. Each source has a table of its possible shardings. An op whose operands are all in one
table only adds columns to it, so a chain of such ops costs no more variables. An op whose operands
are in several tables gets a new table, which is their join. `program` then chooses one row of each
table, such that tables agree on the values that they share.

On a large mesh, the joins grow beyond what a solver can take. With a `width`, each table then keeps
only that many rows: those whose steps so far are the fastest, need the least memory, or do well in
both. This is a beam search, and may lose the optimum.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from paddle_spmd._graph import Value
from paddle_spmd._planning.check import may_run_on_cpu, modes
from paddle_spmd._planning.cluster import Cluster
from paddle_spmd._planning.costs import cost_of, local_bytes
from paddle_spmd._planning.graph_analysis import GraphStep
from paddle_spmd._planning.schedule import Schedule
from paddle_spmd._planning.search.clock import Clock
from paddle_spmd._planning.search.repeats import Repeats
from paddle_spmd._prediction.hazards import find_faults
from paddle_spmd._prediction.quirks import runtime_source_sharding
from paddle_spmd._sharding import Mesh, Sharding

Layout = int
"""An index that stands for a value's sharding in each of Paddle's modes."""

_MAX_EXACT_ROWS = 4000
"""The largest join that is built without a `width`."""
_CANDIDATES = 8
"""How many times `width` rows a join may have, until its own op's cost can rank them."""
_DECAY = 0.5
"""The weight of the rows that lead to a row, in its score."""

Score = tuple[float, float]
"""The seconds and the bytes of a row's steps, and of the best rows that lead to it."""


class TooManyRowsError(Exception):
    """The tables need a `width`."""


class Outcome(NamedTuple):
    """What one step produces and costs in one row. `copies` is the bytes of resharded copies."""

    results: tuple[Layout, ...]
    seconds: float
    excess: float
    copies: int
    result_bytes: int


@dataclass(eq=False)
class Table:
    """Alternatives for some values. `is_choice` marks the table of a source."""

    alive: list[int]
    """The rows that have not led to a hazard."""
    columns: dict[Value, Sequence[Layout]]
    seconds: list[float]
    """Each row's time, if the step has enough computation to hide its overlapped collectives."""
    excess: list[float]
    """The time that each row is assumed to hide, less the computation that it offers for that."""
    scores: list[Score]
    is_choice: bool = False
    agreements: list[int] = field(default_factory=list)

    def groups(self, values: Sequence[Value]) -> dict[tuple[Layout, ...], list[int]]:
        """Return the live rows, grouped by the layouts of these values."""
        found = defaultdict(list)
        columns = [self.columns[value] for value in values]
        for row in self.alive:
            found[tuple([column[row] for column in columns])].append(row)
        return found


class Agreement(NamedTuple):
    """Two tables must choose rows in which these values have the same layouts."""

    first: Table
    first_values: Sequence[Value]
    second: Table
    second_values: Sequence[Value]


@dataclass(eq=False)
class _StepOutcomes:
    step: GraphStep
    table: Table
    outcomes: dict[int, Outcome] = field(default_factory=dict)


class Tables:
    """The tables of a whole graph, without the rows that lead to a hazard."""

    def __init__(
        self,
        schedule: Schedule,
        pins: Mapping[Value, Sharding],
        cluster: Cluster,
        clock: Clock,
        *,
        dynamic: bool,
        width: int | None,
        tolerated: Collection[str] = (),
    ) -> None:
        """`tolerated` are the kinds of hazard that do not rule out a row."""
        self.schedule, self._modes = schedule, modes(dynamic)
        self._clock, self._width = clock, width
        self.is_complete = True
        """Whether no row was dropped for the sake of `width`."""
        on_cpu = may_run_on_cpu(schedule.graph, cluster)
        self._is_safe = cache(
            lambda execution: all(
                fault.kind in tolerated for fault in find_faults(execution, on_cpu=on_cpu)
            )
        )
        self._overlap = cluster.overlap
        self._cost = cache(lambda execution: cost_of(execution, cluster))
        self._layouts: list[tuple[Sharding, ...]] = []
        self._layout_numbers: dict[tuple[Sharding, ...], Layout] = {}
        self._outcomes: dict[tuple[int, tuple[Layout, ...]], Outcome | None] = {}
        self._tables_of: dict[Value, list[Table]] = defaultdict(list)
        self._representative: dict[Value, Value] = {}
        """For a value of a repeated layer, its copy in the repeat that has tables."""
        self._tied: set[tuple[Value, Value]] = set()
        self._unchecked: set[int] = set()
        """The agreements that may rule out more rows."""
        self._step_outcomes: dict[int, _StepOutcomes] = {}
        self.tables: list[Table] = []
        self.agreements: list[Agreement] = []

        repeats = Repeats(schedule, pins)
        self._add_sources(pins, repeats)
        counts: Counter[Hashable] = Counter()
        first: dict[Hashable, _StepOutcomes] = {}
        for index, step in enumerate(schedule.steps):
            clock.check(f"{100 * index // len(schedule.steps)}% of the ops, ")
            if schedule.analysis.is_distributed(step):
                counts[step.op.layer, step.kind] += 1
                key = repeats.shared_layer(step.op.layer), step.kind
                place = *key, counts[step.op.layer, step.kind]
                if place in first and self._can_repeat(step, first[place].step):
                    self._step_outcomes[index] = self._repeat(step, first[place])
                else:
                    self._step_outcomes[index] = first[place] = self._run(step)
        for outcomes_of_step, count in Counter(self._step_outcomes.values()).items():
            for row, outcome in outcomes_of_step.outcomes.items():
                outcomes_of_step.table.seconds[row] += count * outcome.seconds
                outcomes_of_step.table.excess[row] += count * outcome.excess
        self._prune()

    def choices(self, rows: Mapping[Table, int]) -> dict[Value, Sharding]:
        """Return the sources' shardings, given the chosen row of each source's table."""
        shardings = {}
        for value in self.schedule.graph.sources.values():
            representative = self._resolve(value)
            table = self._tables_of[representative][0]
            layout = table.columns[representative][rows[table]]
            shardings[value] = self._layouts[layout][-1]  # dynamic mode keeps every axis
        return shardings

    def memory_at(self, step_index: int) -> tuple[int, dict[Table, Counter[int]]]:
        """Return the bytes in use during a step: a constant, and what each row adds to it."""
        schedule = self.schedule
        constant, added = 0, defaultdict[Table, Counter[int]](Counter)
        live = [
            value
            for value, (first, last) in schedule.analysis.lifetimes.items()
            if first <= step_index <= last
        ]
        for is_persistent, values in (True, schedule.analysis.persistent), (False, live):
            for value, count in Counter(map(self._resolve, values)).items():
                if value not in self._tables_of:
                    constant += count * local_bytes(value, _replicated(value), schedule.mesh)
                    continue
                table = self._tables_of[value][0]
                for (layout,), rows in table.groups([value]).items():
                    sharding = self._layouts[layout][0]
                    size = local_bytes(value, sharding, schedule.mesh)
                    if is_persistent:
                        size = sum(schedule.persistent_bytes(value, sharding))
                    added[table].update(dict.fromkeys(rows, count * size))
        if outcomes_of_step := self._step_outcomes.get(step_index):
            added[outcomes_of_step.table].update(
                {row: outcomes_of_step.outcomes[row].copies for row in outcomes_of_step.table.alive}
            )
        return constant, added

    def _add_sources(self, pins: Mapping[Value, Sharding], repeats: Repeats) -> None:
        graph = self.schedule.graph
        names = {value: name for name, value in reversed(list(graph.sources.items()))}
        shared: dict[Hashable, Value] = {}
        for value, name in reversed(list(names.items())):
            key = repeats.shared_name(name), value in graph.gradients, value.dtype, pins.get(value)
            if shared.setdefault(key, value) is not value:
                self._representative[value] = shared[key]
                continue
            options = [pins[value]] if value in pins else [*_shardings(value, self.schedule.mesh)]
            layouts = [
                self._layout_of(
                    tuple(runtime_source_sharding(option, dynamic=mode) for mode in self._modes)
                )
                for option in options
            ]
            sizes = (sum(self.schedule.persistent_bytes(value, option)) for option in options)
            self._add_table({value: layouts}, [(0, size) for size in sizes]).is_choice = True

    def _run(self, step: GraphStep) -> _StepOutcomes:
        reads = [self._resolve(value) for value in step.reads]
        table = self._table_with(
            [value for value in dict.fromkeys(reads) if value in self._tables_of]
        )
        size = len(table.seconds)
        columns = [
            table.columns.get(value)
            or [self._layout_of((_replicated(value),) * len(self._modes))] * size
            for value in reads
        ]
        outcomes_of_step = _StepOutcomes(step, table)
        for row in table.alive:
            if outcome := self._outcome(step.kind, tuple([column[row] for column in columns])):
                outcomes_of_step.outcomes[row] = outcome
                seconds, size_so_far = table.scores[row]
                table.scores[row] = seconds + outcome.seconds, size_so_far + outcome.result_bytes
        rows = list(outcomes_of_step.outcomes)
        if self._width and not table.is_choice:
            rows = [rows[at] for at in self._best([table.scores[row] for row in rows], self._width)]
        self._keep(table, rows)
        for index, value in enumerate(step.results):
            table.columns[value] = column = [0] * size
            for row, outcome in outcomes_of_step.outcomes.items():
                column[row] = outcome.results[index]
            self._tables_of[value].append(table)
        return outcomes_of_step

    def _can_repeat(self, step: GraphStep, original: GraphStep) -> bool:
        derived = self.schedule.analysis.derived
        pairs = zip(step.reads, original.reads, strict=True)
        return all((first in derived) == (second in derived) for first, second in pairs)

    def _repeat(self, step: GraphStep, original: _StepOutcomes) -> _StepOutcomes:
        """Reuse the outcomes of a step's copy, and require their operands to agree."""
        for pair in zip(step.reads, original.step.reads, strict=True):
            ours, theirs = map(self._resolve, pair)
            if ours is not theirs and ours in self._tables_of and (ours, theirs) not in self._tied:
                self._tied.add((ours, theirs))
                tables = self._tables_of[ours][0], self._tables_of[theirs][0]
                self._agree(Agreement(tables[0], [ours], tables[1], [theirs]))
        self._representative.update(zip(step.results, original.step.results, strict=True))
        return original

    def _agree(self, agreement: Agreement) -> None:
        self.agreements.append(agreement)
        self._unchecked.add(len(self.agreements) - 1)
        for table in agreement.first, agreement.second:
            table.agreements.append(len(self.agreements) - 1)

    def _keep(self, table: Table, rows: list[int]) -> None:
        if len(rows) < len(table.alive):
            table.alive = rows
            self._unchecked.update(table.agreements)

    def _prune(self) -> None:
        """Drop the rows that no row of some other table agrees with, until none is left."""
        while self._unchecked:
            self._clock.check()
            number = max(self._unchecked)
            first, first_values, second, second_values = self.agreements[number]
            groups = first.groups(first_values), second.groups(second_values)
            for table, own, other in (first, *groups), (second, *groups[::-1]):
                if lost := {row for key in own.keys() - other.keys() for row in own[key]}:
                    self._keep(table, [row for row in table.alive if row not in lost])
            self._unchecked.remove(number)

    def _table_with(self, values: list[Value]) -> Table:
        """Return a table with a column for each value: an existing one, or else a new join."""
        parts: list[Table] = []
        missing = set(values)
        while missing:
            tables = [
                table for value in values if value in missing for table in self._tables_of[value]
            ]
            parts.append(
                max(tables, key=lambda t: (len(missing & t.columns.keys()), -len(t.alive)))
            )
            missing -= parts[-1].columns.keys()
        if len(parts) == 1:
            return parts[0]
        self._prune()

        # Joining also on what else the parts have in common leaves out rows that cannot happen.
        common = Counter(value for part in parts for value in part.columns)
        wanted = dict.fromkeys([*values, *(value for value, count in common.items() if count > 1)])
        shared_columns = [[value for value in wanted if value in part.columns] for part in parts]
        header: list[Value] = []
        rows: list[tuple[Layout, ...]] = [()]
        scores: list[Score] = [(0, 0)]
        for part, own in zip(parts, shared_columns, strict=True):
            self._clock.check()
            known = [value for value in own if value in header]
            new = [value for value in own if value not in header]
            endings = defaultdict(list)
            for layouts, members in part.groups(known + new).items():
                seconds, size = map(min, zip(*map(part.scores.__getitem__, members), strict=True))
                endings[layouts[: len(known)]].append((layouts[len(known) :], seconds, size))
            at = list(map(header.index, known))
            matches = [endings[tuple([row[i] for i in at])] for row in rows]
            if self._width is None and sum(map(len, matches)) > _MAX_EXACT_ROWS:
                raise TooManyRowsError
            joined = [
                (row, end, (seconds + more_seconds, size + more_bytes))
                for row, (seconds, size), ends in zip(rows, scores, matches, strict=True)
                for end, more_seconds, more_bytes in ends
            ]
            if self._width:
                best = self._best([score for *_, score in joined], _CANDIDATES * self._width)
                joined = [joined[index] for index in best]
            rows, scores = [row + end for row, end, _ in joined], [score for *_, score in joined]
            header += new
        # Only differences matter, and the parts' common ancestors must not add up without bound.
        least = [min(column) for column in zip(*scores, strict=True)]
        scores = [
            (_DECAY * (seconds - least[0]), _DECAY * (size - least[1])) for seconds, size in scores
        ]
        columns = zip(*rows, strict=True) if rows else [()] * len(header)
        table = self._add_table(dict(zip(header, columns, strict=True)), scores)
        for part, own in zip(parts, shared_columns, strict=True):
            self._agree(Agreement(part, own, table, own))
        return table

    def _best(self, scores: Sequence[Score], count: int) -> Sequence[int]:
        """Return the positions of the best scores in time, in memory and in both, in order."""
        if len(scores) <= count:
            return range(len(scores))
        self.is_complete = False
        seconds, sizes = np.array(scores).T
        by_time, by_memory = (
            np.lexsort(keys).argsort() for keys in ((sizes, seconds), (seconds, sizes))
        )
        ranks = np.minimum(3 * np.minimum(by_time, by_memory), by_time + by_memory)
        return sorted(np.argsort(ranks, kind="stable")[:count].tolist())

    def _add_table(self, columns: dict[Value, Sequence[Layout]], scores: list[Score]) -> Table:
        size = len(scores)
        table = Table(list(range(size)), columns, [0.0] * size, [0.0] * size, scores)
        self.tables.append(table)
        for value in columns:
            self._tables_of[value].append(table)
        return table

    def _outcome(self, kind: int, read: tuple[Layout, ...]) -> Outcome | None:
        """Return None if the step has a hazard, or needs a collective of unknown size."""
        if (kind, read) not in self._outcomes:
            self._clock.check()
            self._outcomes[kind, read] = self._predict(kind, read)
        return self._outcomes[kind, read]

    def _predict(self, kind: int, read: tuple[Layout, ...]) -> Outcome | None:
        executions = []
        by_mode = zip(*map(self._layouts.__getitem__, read), strict=True)
        for dynamic, shardings in zip(self._modes, by_mode, strict=True):
            executions.append(
                execution := self.schedule.predictors[kind].predict(shardings, dynamic=dynamic)
            )
            if not self._is_safe(execution):
                return None
        if any(-1 in port.value.shape for port, _ in executions[0].collectives):
            return None
        cost = self._cost(executions[0])
        results = zip(
            *([port.after for port in execution.results] for execution in executions), strict=True
        )
        hidden = self._overlap * cost.overlapped_seconds
        return Outcome(
            results=tuple(map(self._layout_of, results)),
            seconds=cost.compute_seconds + cost.blocking_seconds + cost.overlapped_seconds - hidden,
            excess=hidden - cost.compute_seconds,
            copies=cost.copies,
            result_bytes=sum(
                local_bytes(port.value, port.after, self.schedule.mesh)
                for port in executions[0].results
            ),
        )

    def _layout_of(self, shardings: tuple[Sharding, ...]) -> Layout:
        layout = self._layout_numbers.setdefault(shardings, len(self._layouts))
        if layout == len(self._layouts):
            self._layouts.append(shardings)
        return layout

    def _resolve(self, value: Value) -> Value:
        return self._representative.get(value, value)


def _replicated(value: Value) -> Sharding:
    return Sharding.replicated(len(value.shape))


def _shardings(value: Value, mesh: Mesh) -> Iterator[Sharding]:
    """Yield the shardings that put at most one mesh axis on a dimension, with no empty shard."""
    for dims in product([None, *range(len(value.shape))], repeat=len(mesh)):
        axis_of = {dim: axis for axis, dim in zip(mesh, dims, strict=True) if dim is not None}
        fits = all(
            mesh.span(value.shape[dim], (axis,), [mesh[axis] - 1]) for dim, axis in axis_of.items()
        )
        if fits and len(axis_of) == len(dims) - dims.count(None):
            yield Sharding.of([axis_of.get(dim) for dim in range(len(value.shape))])
