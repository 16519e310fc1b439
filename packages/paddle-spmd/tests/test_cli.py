import json

from typer.testing import CliRunner

from paddle_spmd import _cli


def test_the_demo_lists_the_collectives():
    result = json.loads(CliRunner().invoke(_cli.app, ["demo", "--json"]).stdout)
    good, flawed = ([c["kind"] for c in plan["collectives"]] for plan in result["plans"].values())
    assert good == ["all_reduce"] * 4
    assert "all_gather" in flawed


def test_without_paddle_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(_cli, "find_spec", lambda name: None)
    result = CliRunner().invoke(_cli.app, ["demo"])
    assert result.exit_code == 2
    assert "paddlepaddle-gpu" in result.stderr
