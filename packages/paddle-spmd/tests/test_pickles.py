"""What release 0.1.0 pickled still loads and works, although its modules have moved."""

import pickle
import subprocess
import sys

import pytest

import paddle_spmd as ps
from paddle_spmd import compat, rules

from .fixtures.write_pickles import FOLDER, objects

PICKLES = FOLDER / "pickles-v1.pkl"
MESH = ps.Mesh(dp=2, mp=4)


@pytest.fixture
def old():
    return pickle.loads(PICKLES.read_bytes())


@pytest.fixture(scope="module")
def new():
    return objects()


@pytest.mark.parametrize(
    "name",
    [
        *("plan", "cluster", "hazard", "verification", "sharding", "steps", "strategy"),
        *("policy", "wishes"),
    ],
)
def test_a_value_equals_one_made_today(name, old, new):
    assert type(old[name]) is type(new[name])
    assert old[name] == new[name]


def test_the_functions_are_todays(old, new):
    assert old["functions"].items() <= new["functions"].items()


def test_a_plan_can_be_checked_propagated_and_saved(old, new, tmp_path):
    plan = old["plan"]
    assert ps.check(plan) == ps.check(new["plan"])
    again = ps.propagate(plan.graph, plan.mesh, plan.shardings, cluster=plan.cluster)
    assert again.collectives == plan.collectives != []
    plan.save(tmp_path / "plan.json")
    assert ps.Plan.load(tmp_path / "plan.json") == plan


@pytest.mark.parametrize("name", ["matmul", "concat", "reshape", "softmax"])
def test_a_call_still_infers(name, old, new):
    inputs = [("dp", "mp")] * len(old[name].shapes)
    assert old[name].forward(MESH, inputs) == new[name].forward(MESH, inputs)
    assert old[name].strategies(MESH) == new[name].strategies(MESH)
    assert old[name].labels == new[name].labels


def test_errors_keep_their_classes_and_contents(old):
    assert type(old["no plan"]) is ps.NoPlanError
    assert (str(old["no plan"]), old["no plan"].least_memory_bytes) == ("nothing fits", 1024)
    assert type(old["verification error"]) is rules.VerificationError


def test_a_compat_rule_answers_for_a_spec(old):
    _, (attr,) = old["rule"].infer_forward(old["spec"], -1)
    assert attr == compat.TensorDistAttr([[0], []], compat.ProcessMesh([[0, 1], [2, 3]]))


def test_the_tools_for_testing_rules_still_work(old):
    draw = rules.Draw(0)
    draw.shape()
    assert old["draw"].shape() == draw.shape()
    assert old["local"].gathered(0, 0).tolist() == [0, 1, 2, 3]
    assert old["wishes"][0].cuts == {"m": ("dp",)}


def test_it_loads_before_the_package_is_imported():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['plan'].mesh)"
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, input=PICKLES.read_bytes(), capture_output=True, check=True)
    assert done.stdout.startswith(b"Mesh(")
