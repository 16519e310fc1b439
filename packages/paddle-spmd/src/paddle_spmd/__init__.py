"""Explains, checks and plans a Paddle model's parallelism, on one CPU and with no weights.

`tune` and `estimate` choose the degrees of parallelism for a decoder, from its config alone.

`trace` records a model as a graph. `propagate` predicts what given shardings lead to, and `search`
finds the best ones. Both return a `Plan`, which `check`, `verify` and `apply` take. Only `trace`,
`verify` and `apply` need Paddle. `paddle_spmd.rules` is about single ops.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

# Pickles from 0.1.0 name modules that have since moved. This folder forwards those paths.
__path__.append(str(Path(__file__).with_name("_pickle_compat")))

__all__ = [
    "Cluster",
    "Collective",
    "Estimate",
    "Graph",
    "Hazard",
    "Layout",
    "Link",
    "Memory",
    "Mesh",
    "ModelSpec",
    "NoPlanError",
    "Plan",
    "Sharding",
    "Traffic",
    "Verification",
    "VerificationError",
    "apply",
    "calibrate",
    "check",
    "estimate",
    "propagate",
    "search",
    "trace",
    "tune",
    "verify",
]

# Each name is imported on first use, so that `paddle-spmd --help` loads no heavy library.
_MODULE_OF = {
    "Cluster": "_planning.cluster",
    "Collective": "_planning.results",
    "Estimate": "_tuning.estimate",
    "Graph": "_graph",
    "Hazard": "_planning.check",
    "Layout": "_tuning.layout",
    "Link": "_planning.cluster",
    "Memory": "_planning.results",
    "Mesh": "_sharding",
    "ModelSpec": "_tuning.model_spec",
    "NoPlanError": "_planning.search",
    "Plan": "_planning.plan",
    "Sharding": "_sharding",
    "Traffic": "_tuning.estimate",
    "Verification": "_verify",
    "VerificationError": "_simulator",
    "apply": "_apply",
    "calibrate": "_tuning.estimate",
    "check": "_planning.check",
    "estimate": "_tuning.estimate",
    "propagate": "_planning.propagate",
    "search": "_planning.search",
    "trace": "_trace",
    "tune": "_tuning.tune",
    "verify": "_verify",
}

if TYPE_CHECKING:
    from paddle_spmd._apply import apply
    from paddle_spmd._graph import Graph
    from paddle_spmd._planning.check import Hazard, check
    from paddle_spmd._planning.cluster import Cluster, Link
    from paddle_spmd._planning.plan import Plan
    from paddle_spmd._planning.propagate import propagate
    from paddle_spmd._planning.results import Collective, Memory
    from paddle_spmd._planning.search import NoPlanError, search
    from paddle_spmd._sharding import Mesh, Sharding
    from paddle_spmd._simulator import VerificationError
    from paddle_spmd._trace import trace
    from paddle_spmd._tuning.estimate import Estimate, Traffic, calibrate, estimate
    from paddle_spmd._tuning.layout import Layout
    from paddle_spmd._tuning.model_spec import ModelSpec
    from paddle_spmd._tuning.tune import tune
    from paddle_spmd._verify import Verification, verify
else:  # a type checker that saw `__getattr__` would accept any misspelled name

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
