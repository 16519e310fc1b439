"""The integer program: a variable for each row of each table. Only choices are integers."""

import warnings
from collections import Counter
from collections.abc import Mapping
from time import monotonic

import numpy as np

from paddle_spmd._graph import Value
from paddle_spmd._planning.search.tables import Table, Tables
from paddle_spmd._sharding import Sharding

_SCALE = 1e6
"""Costs and bytes are scaled to about this, so that the solver's tolerances are far below them."""


class Program:
    def __init__(self, tables: Tables, deadline: float) -> None:
        import highspy

        self._tables, self._deadline = tables, deadline
        self._index: dict[Table, dict[int, int]] = {}
        seconds: list[float] = []
        for table in tables.tables:
            self._index[table] = {row: at for at, row in enumerate(table.alive, len(seconds))}
            seconds += (table.seconds[row] for row in table.alive)
        least = sum(min((t.seconds[row] for row in t.alive), default=0) for t in tables.tables)
        self._seconds = np.array([*seconds, 0]) * (_SCALE / (least or 1))
        self._peak = len(seconds)
        """The variable that bounds the memory at every moment that is watched."""
        self._bounded_steps: set[int] = set()
        self._unit = 0.0
        self._last: dict[Table, int] = {}

        self._solver = solver = highspy.Highs()
        for option, value in ("output_flag", False), ("mip_rel_gap", 0.0), ("threads", 1):
            solver.setOptionValue(option, value)
        count = self._peak + 1
        solver.addVars(count, np.zeros(count), np.array([1.0] * self._peak + [np.inf]))
        for table, index in self._index.items():
            self._add_constraint(dict.fromkeys(index.values(), 1), 1, 1)
            for variable in index.values() if table.is_choice else ():
                solver.changeColIntegrality(variable, highspy.HighsVarType.kInteger)
        for first, first_values, second, second_values in tables.agreements:
            theirs = second.groups(second_values)
            for layouts, rows in first.groups(first_values).items():
                terms = Counter(self._index[first][row] for row in rows)
                terms.subtract(self._index[second][row] for row in theirs[layouts])
                self._add_constraint(terms, 0, 0)

    def bound_memory_at(self, step_index: int) -> bool:
        """Bound the memory during one more step. False if it is bounded already."""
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

    def exclude_last(self) -> None:
        terms = {self._index[table][row]: 1 for table, row in self._last.items()}
        self._add_constraint(terms, -np.inf, len(terms) - 1)

    def solve(self, limit: float | None, *, for_memory: bool) -> dict[Value, Sharding] | None:
        """The sources' shardings that take the least time, or memory. None if there are none."""
        import highspy

        if not all(self._index.values()):
            return None
        solver, variables = self._solver, np.arange(self._peak + 1, dtype=np.int32)
        costs = (variables == self._peak).astype(float) if for_memory else self._seconds
        solver.changeColsCost(len(variables), variables, costs)
        most = np.inf if limit is None else (limit + 0.5) / self._unit
        solver.changeColBounds(self._peak, 0, most)
        solver.setOptionValue("time_limit", max(self._deadline - monotonic(), 0.0))
        solver.run()
        status, solution = solver.getModelStatus(), solver.getSolution()
        if status == highspy.HighsModelStatus.kInfeasible:
            return None
        if status != highspy.HighsModelStatus.kOptimal:
            advice = "Raise time_limit, or pin some shardings."
            if not solution.value_valid:
                raise TimeoutError(f"the solver stopped with no plan ({status.name[1:]}). {advice}")
            warnings.warn(
                f"the solver ran out of time, so a better plan may exist. {advice}", stacklevel=4
            )
        values = solution.col_value
        self._last = {
            table: max(index, key=lambda row: values[index[row]])
            for table, index in self._index.items()
            if table.is_choice
        }
        return self._tables.choices(self._last)

    def _add_constraint(self, terms: Mapping[int, float], least: float, most: float) -> None:
        variables = np.fromiter(terms, np.int32, len(terms))
        self._solver.addRow(least, most, len(terms), variables, np.fromiter(terms.values(), float))
