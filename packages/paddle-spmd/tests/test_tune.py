"""`tune` finds what brute force does, and its command explains the choice."""

import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from itertools import product
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from paddle_spmd import Layout, ModelSpec, estimate, tune
from paddle_spmd._cli import app
from tests.configs import LLAMA_8B, LLAMA_70B, MIXTRAL
from tests.marks import cases

SMALL, LARGE = map(ModelSpec.from_config, (LLAMA_8B, LLAMA_70B))
JOB = {"cluster": "h100", "global_batch": 16, "seq_len": 4096}


@cases("config", {"dense": LLAMA_8B, "experts": MIXTRAL | {"num_hidden_layers": 8}})
def test_no_layout_that_paddle_runs_beats_the_winner(config):
    model, found = ModelSpec.from_config(config), []
    degrees = [
        (dp, tp, 8 // (dp * tp)) for dp in (1, 2, 4, 8) for tp in (1, 2, 4, 8) if dp * tp <= 8
    ]
    names = "vpp", "ep", "zero", "sequence_parallel", "recompute", "micro_batch"
    choices = product((1, 2), (1, 4, 8), range(4), (False, True), ("none", "full"), (1, 2, 4))
    for (dp, tp, pp), values in product(degrees, choices):
        with suppress(ValueError):
            layout = Layout(dp=dp, tp=tp, pp=pp, **dict(zip(names, values, strict=True)))
            found.append(estimate(model, layout, **JOB))
    ranked = tune(model, devices=8, **JOB)
    assert ranked[0].seconds <= min(x.seconds for x in found if x.fits and not x.warnings)
    assert [x.seconds for x in ranked] == sorted(x.seconds for x in ranked)
    assert all(x.fits and not x.warnings and x.layout.devices == 8 for x in ranked)
    assert ranked[0] == estimate(model, ranked[0].layout, **JOB)


def test_pins_hold_even_where_paddle_objects():
    ranked = tune(SMALL, devices=8, pp=2, zero=2, fp32_gradients=False, **JOB)
    assert {(x.layout.pp, x.layout.zero, x.layout.fp32_gradients) for x in ranked} == {
        (2, 2, False)
    }
    (objection,) = tune(SMALL, devices=8, dp=2, pp=2, zero=2, **JOB)[0].warnings
    assert "refuses a pipeline with zero=2" in objection


def test_a_vocabulary_that_tp_cannot_divide_rules_it_out():
    ranked = tune(replace(SMALL, vocab_size=50257), devices=8, **JOB)
    assert {x.layout.tp for x in ranked} == {1}


def test_if_nothing_fits_the_devices_that_would_are_named():
    with pytest.warns(UserWarning, match="No layout fits on 8 devices .* fit on 24 devices"):
        assert tune(LARGE, devices=8, **JOB) == []
    assert tune(LARGE, devices=24, **JOB)


@cases(
    ("pins", "message"),
    {
        "not_a_factor": ({"tp": 3}, "must equal the devices"),
        "unknown": ({"mp": 2}, "'mp' cannot be pinned"),
        "bad_value": ({"recompute": "some"}, "recompute must be"),
        "no_experts": ({"ep": 2}, "no experts"),
        "batch": ({"micro_batch": 5}, "not a multiple"),
    },
)
def test_impossible_pins_are_explained(pins, message):
    with pytest.raises(ValueError, match=message):
        tune(SMALL, devices=8, **JOB, **pins)


@pytest.fixture
def command(tmp_path):
    def arguments(*more, config=LLAMA_8B):
        (tmp_path / "config.json").write_text(json.dumps(config))
        job = "--devices 8 --cluster h100 --global-batch 16 --seq-len 4096"
        return ["tune", str(tmp_path / "config.json"), *job.split(), *more]

    return arguments


def test_the_command_explains_the_librarys_winner(command):
    result = CliRunner().invoke(app, command("--tp", "2", "--no-sequence-parallel"))
    best = tune(SMALL, devices=8, tp=2, sequence_parallel=False, **JOB)[0]
    assert result.exit_code == 0
    for text in f"Best: {best.layout}\n", "Why: ", "ruled out", "tensor_model_parallel_size: 2":
        assert text in result.stdout
    assert '"mp_degree": 2,' in result.stdout


def test_the_page_has_a_dot_for_every_layout(command, tmp_path):
    result = CliRunner().invoke(app, command("--json", "--html", str(tmp_path / "page.html")))
    report, page = json.loads(result.stdout), (tmp_path / "page.html").read_text()
    chart = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + 6])
    limit = float(chart.find("text[@class='limit']").get("x"))
    places = {g.get("class"): [float(dot.get("cx")) for dot in g] for g in chart.findall("g")}
    assert max(places["fits"] + places["ruled"]) <= limit <= min(places["over"])
    assert len(places["fits"]) == report["fitting"]
    assert sum(map(len, places.values())) == report["tried"] + 1
    assert "<script" not in page


def test_the_command_is_calibrated_by_a_measurement(command):
    pins = "--dp 8 --zero 2 --recompute full --micro-batch 1 --json --measured"
    result = CliRunner().invoke(app, command(*pins.split(), "dp=8,zero=2,recompute=full:3.5s"))
    assert json.loads(result.stdout)["estimates"][0]["seconds"] == pytest.approx(3.5)


def test_the_command_exits_with_1_if_nothing_fits(command, tmp_path):
    page = tmp_path / "page.html"
    result = CliRunner().invoke(app, command("--json", "--html", str(page), config=LLAMA_70B))
    assert (result.exit_code, json.loads(result.stdout)["devices_that_fit"]) == (1, 24)
    assert "It would fit on 24 devices" in page.read_text()


@cases(
    ("more", "message"),
    {
        "pin": (["--tp", "3"], "no layout of 8 devices"),
        "measurement": (["--measured", "mp=2:3"], "LAYOUT:SECONDS"),
        "memory": (["--memory", "lots"], "a size is"),
        "network": (["--network", "wifi"], "no link preset"),
    },
)
def test_the_command_refuses_bad_input(command, more, message):
    result = CliRunner().invoke(app, command(*more))
    assert (result.exit_code, result.stdout, message in result.stderr) == (2, "", True)


def test_the_command_needs_no_paddle(command):
    program = "import sys; sys.modules['paddle'] = None; from paddle_spmd._cli import app; app()"
    output = subprocess.check_output([sys.executable, "-c", program, *command()], text=True)
    assert "Best: " in output
