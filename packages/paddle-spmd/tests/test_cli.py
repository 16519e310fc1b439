"""The commands `explain`, `check`, `plan` and `demo`, called in this process."""

import json
import sys
from html.parser import HTMLParser

import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from typer.testing import CliRunner

import paddle_spmd as ps
from paddle_spmd import _cli
from paddle_spmd._cli import demo
from paddle_spmd._cli.units import parse_size
from tests.marks import cases
from tests.test_plan_file import FIXTURE

MODEL = """
import paddle
from tests.models import Calls, Llama

def build():
    print("building")
    ids = paddle.static.InputSpec([8, 64], "int64", "ids")
    return Llama(width=256, hidden=1024, layers=3), [ids]

def norms():
    blocks = [Calls(lambda _, x: paddle.nn.functional.normalize(x)) for _ in range(2)]
    return paddle.nn.Sequential(("<script>&", paddle.nn.Sequential(*blocks)))

def broken():
    return 1 / 0
"""
MEGATRON = """
ids = ["dp", "-"]
"layers.*.attn.[qkv].weight" = ["-", "mp"]
"*.attn.o.weight" = ["mp", "-"]
"*.gate.weight" = ["-", "mp"]
"*.up.weight" = ["-", "mp"]
"*.down.weight" = ["mp", "-"]
"""
BUILD = "my models/net.py:build"
LLAMA = BUILD, "--mesh", "dp=2,mp=2"
NORMS = "my models/net.py:norms", "--mesh=mp=2", "--input", "x=4x4", "--shardings=tp.toml"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my models").mkdir()
    (tmp_path / "my models" / "net.py").write_text(MODEL)
    (tmp_path / "tp.toml").write_text(MEGATRON)
    return tmp_path


def run(*arguments):
    return CliRunner().invoke(_cli.app, list(map(str, arguments)), catch_exceptions=False)


def run_json(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.slow
def test_the_demo_lists_the_collectives(monkeypatch):
    # This makes the search much shorter. The README's test runs the demo at its real size.
    monkeypatch.setattr(demo, "LAYERS", 1)
    result = run_json("demo")
    plans = result["plans"].values()
    assert result["best"]["seconds"] <= min(plan["seconds"] for plan in plans)
    assert "p_norm" in result["hazards"][0]
    good, flawed = ([row["kind"] for row in plan["collectives"]] for plan in plans)
    assert good == ["all_reduce"] * 2
    assert "all_gather" in flawed


@pytest.mark.parametrize("arguments", [["demo"], ["explain", *LLAMA]], ids=["demo", "explain"])
def test_a_missing_paddle_is_explained(arguments, monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    result = run(*arguments)
    assert result.exit_code == 2
    assert "paddlepaddle-gpu" in result.stderr


def test_explain_folds_repeats_and_puts_the_costliest_first():
    arguments = "explain", *LLAMA, "--shardings=tp.toml", "--training", "--link=dp=ethernet100"
    report = run_json(*arguments)
    rows = report["collectives"]
    seconds = [row["seconds"] for row in rows]
    assert seconds == sorted(seconds, reverse=True)
    forward = [(row["layer"], row["count"]) for row in rows if row["phase"] == "forward"]
    assert forward == [("layers.[0-2].attn.o", 3), ("layers.[0-2].mlp.down", 3)]
    assert rows[0]["axis"] == "dp"
    parts = [row["compute_seconds"] + row["communication_seconds"] for row in report["layers"]]
    assert sum(parts) == pytest.approx(report["seconds"])
    text = run(*arguments, "--top=2").stdout
    assert f"{len(rows) - 2} more rows" in text
    assert "No known hazard." in text


def test_check_exits_1_and_names_the_layer_and_the_fix(folder):
    assert run("check", *LLAMA, "--shardings=tp.toml").exit_code == 0
    (folder / "tp.toml").write_text('x = ["-", "mp"]')
    result = run("check", *NORMS)
    assert result.exit_code == 1
    assert "<script>&.[0-1]: p_norm gives a wrong result" in result.stdout
    assert "Fix: Write it as" in result.stdout


class PageContents(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links.extend(value for name, value in attrs if name in ("href", "src"))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_is_self_contained_and_keeps_names_as_text(folder):
    (folder / "tp.toml").write_text('x = ["-", "mp"]')
    run("check", *NORMS, "--html=a page.html")
    page = PageContents()
    page.feed((folder / "a page.html").read_text())
    assert {"svg", "table"} <= page.tags
    assert "script" not in page.tags
    assert page.links == ["data:,"]
    assert "<script>&.[0-1]" in page.texts


@pytest.mark.slow
def test_a_plan_can_be_saved_and_its_shardings_pasted(folder):
    (folder / "pin.toml").write_text('"layers.1.mlp.up.weight" = ["mp", "-"]')
    arguments = BUILD, "--mesh", "mp=2", "--training"
    result = run("plan", *arguments, "--memory=90MB", "--shardings=pin.toml", "--output=p.json")
    plan = ps.Plan.load("p.json")
    assert plan.memory_bytes <= 90e6
    assert plan.shardings["layers.1.mlp.up.weight"] == ("mp", None)
    first_paragraph = result.stdout.split("\n\n")[0]
    _heading, shardings = first_paragraph.split("\n", maxsplit=1)
    (folder / "found.toml").write_text(shardings)
    again = run_json("explain", *arguments, "--shardings=found.toml")
    assert again["seconds"] == plan.seconds
    assert run_json("explain", "p.json") == again | {"model": "p.json"}


@pytest.mark.slow
def test_plan_gives_the_least_memory_that_fits():
    result = run("plan", FIXTURE, "--memory=1", "--json")
    assert result.exit_code == 1
    least = json.loads(result.stdout)["least_memory_bytes"]
    assert run_json("plan", FIXTURE, f"--memory={least}")["memory_bytes"] == least


def test_a_saved_model_and_a_module(folder):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
    paddle.jit.save(model, "my models/saved", [InputSpec([None, 4], name="x")])
    (folder / "tp.toml").write_text('x = ["-", "mp"]')
    options = "--mesh=mp=2", "--shardings=tp.toml", "--input=x=6x4"
    (row,) = run_json("explain", "my models/saved", *options)["collectives"]
    assert (row["kind"], row["bytes"]) == ("all_reduce", 6 * 8 * 4)
    (row,) = run_json("explain", "paddle.nn:Softmax", *options)["collectives"]
    assert (row["kind"], row["bytes"]) == ("all_gather", 6 * 2 * 4)


@cases(
    "content",
    {
        "bom_and_crlf": b'\xef\xbb\xbf# rows\r\n"0.weight" = ["mp", "-"]\r\n',
        "utf_16": '"0.weight" = ["mp", ""]'.encode("utf-16"),
        "table_and_string": b'[shardings]\n0.weight = "mp, None"',
        "dotted_table": b'[0]\nweight = [["mp"], []]',
        "unquoted_globs": b'0.bias = ["-"]\n0*.weight = ["-", "-"]\n0.weight = "mp,-"',
    },
)
def test_shardings_as_they_are_really_typed(content, folder):
    (folder / "tp.toml").write_bytes(content)
    assert run_json("explain", FIXTURE, "--shardings=tp.toml")["shardings"]["0.weight"] == [
        "mp",
        "-",
    ]


@cases(
    ("content", "message"),
    {
        "python_none": (b'x = [None, "mp"]', 'line 1, column 8). Each line is like "layers'),
        "dims_mapping": (b"x = [0, -1]", "needs names of mesh axes, not 0"),
        "number": (b"x = 2", "needs a list"),
        "misspelt_name": (b'"0.wieght" = "mp,-"', "closest names are '0.weight'"),
        "latin_1": (b'x = "\xe9"', "Save it as UTF-8"),
        "too_large": (b"#" * 2**21, "1 MiB"),
    },
)
def test_bad_shardings_are_explained(content, message, folder):
    (folder / "tp.toml").write_bytes(content)
    result = run("explain", FIXTURE, "--shardings=tp.toml")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@cases(
    ("arguments", "message"),
    {
        "no_mesh": ([BUILD], "--mesh dp=2,mp=4"),
        "no_factory": (["my models/net.py", "--mesh=a=2"], "name the function"),
        "misspelt_factory": (
            ["my models/net.py:biuld", "--mesh=a=2"],
            "no function or class 'biuld'",
        ),
        "factory_raises": (
            ["my models/net.py:broken", "--mesh=a=2"],
            "division by zero (at my models/net.py:15)",
        ),
        "no_inputs": (["my models/net.py:norms", "--mesh=a=2"], "Give --input"),
        "absent_module": (["absent:build", "--mesh=a=2"], "No module named 'absent'"),
        "absent_saved_model": (["absent", "--mesh=a=2"], "no saved model"),
        "bad_dtype": ([*LLAMA, "--input=ids=8x4:long"], "The dtypes are"),
        "absent_folder": ([*LLAMA, "--html=absent/a.html"], "folder that exists"),
        "bad_memory": ([*LLAMA, "--memory=lots"], "such as 80GiB"),
        "bad_link": ([*LLAMA, "--link=fast"], "AXIS=LINK"),
        "inputs_for_a_plan": ([FIXTURE, "--input=4x4"], "holds its own graph"),
    },
)
def test_mistakes_are_explained(arguments, message):
    result = run("plan", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("80GB", 80 * 10**9),
        ("80 gib", 80 * 2**30),
        ("80G", 80 * 2**30),
        ("8e10", 80 * 10**9),
        ("1,000", 1000),
        ("1.5KiB", 1536),
        ("512B", 512),
    ],
)
def test_a_size_is_parsed(text, size):
    assert parse_size(text) == size
