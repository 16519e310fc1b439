"""The integer program that chooses one row from each of the search's tables.

Variables:
    x[t, r] in [0, 1]: whether table t takes its row r. It is an integer only in the tables of the
        sources. Every other table is determined by those, so its variables follow.
    peak >= 0: an upper bound on a device's memory.
    excess >= 0: the time of the overlapped collectives for which no computation is left.

Objective, in `solve`:
    Minimize `excess` plus the sum of seconds[t, r] * x[t, r], over all tables and rows.
    To find the least memory that any plan needs, minimize `peak` instead.

Constraints:
    1. Each table takes one row (`_choose_one_row`): the sum of x[t, r] over r is 1.
    2. Tables agree on the values that they share (`_agree`): for each agreement between t and u,
        and each layout L of its values, the sum of x[t, r] over the rows with L equals the sum of
        x[u, r] over the rows with L.
    3. Memory at a step s (`bound_memory_at`): constant[s] + the sum of bytes[s, t, r] * x[t, r] is
        at most `peak`, which `solve` bounds by the limit.
    4. A rejected answer is not repeated (`exclude_last`): the sum of its k integer variables is at
        most k - 1.
    5. Overlap needs computation (`bound_overlap`): the sum of excess[t, r] * x[t, r] is at most
        `excess`.

Hazards need no constraint, because their rows have been removed from the tables. Constraint 3 is
added lazily, since few steps are ever the peak: `search` evaluates each answer exactly, and bounds
the step at which it exceeds the limit. Constraint 4 is for an answer that met the limit only within
the solver's tolerance. Constraint 5 is added only once an answer violates it.
"""

from collections import Counter
from collections.abc import Mapping
from threading import Event, Thread

import numpy as np

from paddle_spmd._graph import Value
from paddle_spmd._planning.search.clock import ADVICE, Clock
from paddle_spmd._planning.search.tables import Agreement, Table, Tables
from paddle_spmd._sharding import Sharding

_SCALE = 1e6
"""Costs and bytes are scaled to about this, so that the solver's tolerances are far below them."""
_BEAM_GAP = 0.01
"""How near to its own optimum an answer must be, if the tables may have lost the true one."""
_GRACE_SECONDS = 1.0
"""How long the solver gets to stop. Some of its stages look at neither its clock nor a request."""


class Program:
    """The program in the HiGHS solver. Constraints can be added between calls of `solve`."""

    def __init__(self, tables: Tables, clock: Clock) -> None:
        import highspy

        self._tables, self._clock = tables, clock
        self.ran_out_of_time = False
        """Whether an answer was returned before it was known to be the best."""
        self._index: dict[Table, dict[int, int]] = {}
        seconds: list[float] = []
        for table in tables.tables:
            self._index[table] = {row: var for var, row in enumerate(table.alive, len(seconds))}
            seconds += (table.seconds[row] for row in table.alive)
        least = sum(min((t.seconds[row] for row in t.alive), default=0) for t in tables.tables)
        self._time_scale = _SCALE / (least or 1)
        self._seconds = np.append(np.array(seconds) * self._time_scale, [0, 1])
        self._is_overlap_bounded = False
        self._peak = len(seconds)
        """The index of the variable `peak`, which follows those of the rows. `excess` is next."""
        self._bounded_steps: set[int] = set()
        self._unit = 0.0
        """The bytes in one unit of `peak`. The first memory constraint sets it."""
        self._last: dict[Table, int] = {}

        self._solver = solver = highspy.Highs()
        solver.HandleUserInterrupt = True
        gap = 0.0 if tables.is_complete else _BEAM_GAP
        for option, value in ("output_flag", False), ("mip_rel_gap", gap), ("threads", 1):
            solver.setOptionValue(option, value)
        count = self._peak + 2
        solver.addVars(count, np.zeros(count), np.array([1.0] * self._peak + [np.inf] * 2))
        for table, index in self._index.items():
            self._choose_one_row(table)
            if table.is_choice:
                for variable in index.values():
                    solver.changeColIntegrality(variable, highspy.HighsVarType.kInteger)
        for agreement in tables.agreements:
            clock.check()
            self._agree(agreement)

    def _choose_one_row(self, table: Table) -> None:
        self._add_constraint(dict.fromkeys(self._index[table].values(), 1), 1, 1)

    def _agree(self, agreement: Agreement) -> None:
        first, first_values, second, second_values = agreement
        second_rows = second.groups(second_values)
        for layouts, rows in first.groups(first_values).items():
            terms = Counter(self._index[first][row] for row in rows)
            terms.subtract(self._index[second][row] for row in second_rows[layouts])
            self._add_constraint(terms, 0, 0)

    def bound_memory_at(self, step_index: int) -> bool:
        """Bound the memory during one more step. Return False if it is bounded already."""
        if step_index in self._bounded_steps:
            return False
        self._bounded_steps.add(step_index)
        constant, added = self._tables.memory_at(step_index)
        least = constant + sum(min(sizes.values(), default=0) for sizes in added.values())
        self._unit = self._unit or max(least, 1) / _SCALE
        terms = {
            self._index[table][row]: size / self._unit
            for table, sizes in added.items()
            for row, size in sizes.items()
        }
        self._add_constraint({**terms, self._peak: -1}, -np.inf, -constant / self._unit)
        return True

    def bound_overlap(self) -> bool:
        """Charge for the collectives that outlast the computation. Return False if it does."""
        if self._is_overlap_bounded:
            return False
        self._is_overlap_bounded = True
        terms = {
            variable: table.excess[row] * self._time_scale
            for table, index in self._index.items()
            for row, variable in index.items()
        }
        self._add_constraint({**terms, self._peak + 1: -1}, -np.inf, 0)
        return True

    def exclude_last(self) -> None:
        """Forbid the answer that `solve` last returned."""
        terms = {self._index[table][row]: 1 for table, row in self._last.items()}
        self._add_constraint(terms, -np.inf, len(terms) - 1)

    def solve(self, limit: float | None, *, for_memory: bool) -> dict[Value, Sharding] | None:
        """Return the sources' shardings with the least time or memory, or None if none fit."""
        import highspy

        if not all(self._index.values()):
            return None
        solver, variables = self._solver, np.arange(self._peak + 2, dtype=np.int32)
        costs = (variables == self._peak).astype(float) if for_memory else self._seconds
        solver.changeColsCost(len(variables), variables, costs)
        # Half a byte of slack keeps rounding from excluding a plan that fits exactly.
        most = np.inf if limit is None else (limit + 0.5) / self._unit
        solver.changeColBounds(self._peak, 0, most)
        solver.setOptionValue("time_limit", max(self._clock.remaining, 0.0))
        self._run()
        status, solution = solver.getModelStatus(), solver.getSolution()
        if status == highspy.HighsModelStatus.kInfeasible:
            return None
        if status != highspy.HighsModelStatus.kOptimal:
            if not solution.value_valid:
                raise TimeoutError(f"the solver stopped with no plan ({status.name[1:]}). {ADVICE}")
            self.ran_out_of_time = True

        values = solution.col_value
        self._last = {
            table: max(index, key=lambda row: values[index[row]])
            for table, index in self._index.items()
            if table.is_choice
        }
        return self._tables.choices(self._last)

    def _run(self) -> None:
        """Run the solver in a thread, so that this one can take Ctrl-C and keep the deadline."""
        self._clock.check()
        finished = Event()

        def work() -> None:
            try:
                self._solver.run()
            finally:
                finished.set()

        try:
            Thread(target=work, name="paddle-spmd-solver", daemon=True).start()
            while not finished.wait(0.1):
                self._clock.report()
                if self._clock.remaining < -_GRACE_SECONDS:
                    self._clock.check()
        finally:
            if not finished.is_set():
                self._solver.cancelSolve()
                finished.wait(_GRACE_SECONDS)

    def _add_constraint(self, terms: Mapping[int, float], least: float, most: float) -> None:
        variables = np.fromiter(terms, np.int32, len(terms))
        self._solver.addRow(least, most, len(terms), variables, np.fromiter(terms.values(), float))
