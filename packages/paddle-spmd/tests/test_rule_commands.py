"""`paddle-spmd rule` and `paddle-spmd audit`, as a user types them."""

import json
import re
import shlex

import pytest
from typer.testing import CliRunner

from paddle_spmd._cli import app
from tests.marks import cases


def run(line):
    return CliRunner(env={"COLUMNS": "200"}).invoke(app, shlex.split(line))


def run_json(line):
    result = run(f"{line} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_picture_shows_who_holds_each_block():
    printed = run("rule matmul 8x6:dp,mp 6x4:mp,- --mesh dp=2,mp=2").stdout
    rows = [re.split(r"\s*│\s*", line)[1:-1] for line in printed.splitlines() if "│" in line]
    assert rows == [
        ["", "0:3", "3:6"],
        ["0:4", "rank 0", "rank 1"],
        ["4:8", "rank 2", "rank 3"],
        ["0:3", "ranks 0 2"],
        ["3:6", "ranks 1 3"],
        ["0:4", "terms on ranks 0 1"],
        ["4:8", "terms on ranks 2 3"],
    ]
    assert "output 0 [8, 4] as [dp, -] + partial sum on mp" in printed


@cases(
    ("shape", "ranges"),
    {
        "uneven": ("5", ["0:2", "2:4", "4:5", "empty"]),
        "unknown": ("?", ["part 1", "part 2", "part 3", "part 4"]),
    },
)
def test_short_empty_and_unknown_shards_are_named(shape, ranges):
    (output,) = run_json(f"rule transpose {shape}:mp perm=0 --mesh mp=4")["outputs"]
    assert [block["ranges"][0] for block in output["blocks"]] == ranges


def test_reshards_are_shown_and_absent_inputs_are_left_out():
    line = "rule layer_norm 8x16:dp,mp none none"
    (x,) = run_json(line)["inputs"]
    assert x["reshard"] == [{"kind": "all_gather", "axis": "mp", "bytes": 4 * 4 * 4}]
    assert "from [dp, mp], by all_gather on mp" in run(line).stdout


def test_backward_and_every_strategy():
    result = run_json("rule matmul 8x6 6x4 --output -,mp --all --mesh mp=2")
    assert [tensor["sharding"] for tensor in result["inputs"]] == ["[-, -]", "[-, mp]"]
    assert "[-, mp], [mp, -] -> [-, -] + partial sum on mp" in result["strategies"]


def test_a_list_argument_takes_the_remaining_tensors():
    result = run_json("rule concat 4x2:dp,- 4x3:dp,- 4x1:dp,- axis=1")
    assert [tensor["name"] for tensor in result["inputs"]] == ["x[0]", "x[1]", "x[2]"]


@pytest.mark.parametrize(
    "typed",
    [
        "8x16:dp,-+mp shape=8x4x4",
        "8 x 16 : dp, - + sum=mp shape = 8, 4, 4",
        "[8, 16]:[dp, None]+SUM=mp shape=[8, 4, 4]",
        "'[8, 16] as [dp, -] + partial sum on mp' 'shape=(0, 4, -1)'",
        """ "(8, 16):('dp', None)+sum=mp" "shape='8,4,4'" """,
        "8X16:0,-1+sum=1 shape=8,4,4",
        "8,16:dp,+sum=mp shape=0x4x-1 --mesh 'dp = 2, mp = 4'",
        "8x16:dp,_+sum=mp shape=8,4,4 --mesh 'Mesh(dp=2, mp=4)'",
        """8x16:dp,-+sum=mp shape=8,4,4 --mesh '{"dp": 2, "mp": 4}'""",
    ],
)
def test_other_spellings_mean_the_same(typed):
    assert run_json(f"rule reshape {typed}") == run_json(
        "rule reshape 8x16:dp,-+sum=mp shape=8,4,4"
    )


@pytest.mark.parametrize("typed", ["d0*d1,-", "0.1,-1", "'[[0, 1], -1]'", "'((d0, d1), None)'"])
def test_unnamed_mesh_axes_get_paddles_names(typed):
    result = run_json(f"rule relu 8x2:{typed} --mesh 2x4")
    assert result["mesh"] == {"d0": 2, "d1": 4}
    assert result["outputs"][0]["sharding"] == "[d0*d1, -]"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rule matmull 4x4 4x4", "Did you mean 'matmul'"),
        ("rule matmul 4x4", "Write `matmul X Y transpose_x=... transpose_y=..."),
        ("rule sum 4x4 1", "Write `sum X axis=..."),
        ("rule sum 4x4 dim=1", "no attribute 'dim'"),
        ("rule sum 4x4 axis=2", "axis 2 is out of range"),
        ("rule relu 4x4 --mesh dp=2 mp=4", "--mesh dp=2,mp=4"),
        ("rule relu 4x4:tp,-", "Mesh(dp=2, mp=4) has no axis 'tp'"),
        ("rule relu 4x4:dp", "has 2 dimensions"),
        ("rule relu 4by4", "a shape is sizes joined by x"),
        ("rule relu 4:-+mean=mp", "by sum, max, min, product, avg"),
        ("rule relu 4 --mesh dp=0", "from 1 up"),
        ("rule relu 4 --mesh dp=2,dp=2", "distinct names"),
        ("rule relu 4 --output dp --output mp", "expected 1 output shardings"),
        ("audit softmx", "Did you mean 'softmax'"),
        ("audit mean", "no registered rule for 'mean'"),
        ("audit moe_gate_dispatch", "cannot be called from Python"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(line, message):
    result = run(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_the_audit_exits_1_with_a_counterexample():
    result = run("audit logsumexp --cases 10")
    assert result.exit_code == 1
    assert re.search(r"case: +logsumexp\(\[2\] as \[a\].* on Mesh\(a=2\)", result.stdout)
    assert "Paddle: [a] -> [] + partial sum on a" in result.stdout
    assert "sound:  [-] -> []" in result.stdout


def test_the_audit_exits_0_for_sound_rules():
    result = run_json("audit relu, 'tanh' relu --cases 5")
    assert (result["counts"], result["faulty"]) == ({"same": 2 * 2 * 5}, [])


def test_the_audit_prints_markdown():
    printed = run("audit mean_all --cases 10 --markdown").stdout
    assert re.search(r"## Wrong forward\n\n.*\n(\|---){4}\|\n\| mean_all \| `mean_all\(", printed)
