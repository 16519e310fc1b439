import json

from typer.testing import CliRunner

from torch_optim_patch._cli import app, demo


def test_without_flashoptim_the_demo_patches_a_stand_in(monkeypatch):
    monkeypatch.setattr(demo, "find_spec", lambda name: None)
    outcome = CliRunner().invoke(app, ["demo", "--json"])
    assert outcome.exit_code == 0
    result = json.loads(outcome.stdout)
    unpatched, patched = result["trials"]
    assert unpatched["failure"] or unpatched["error_by_ranks"]["3"] > 0.1
    assert patched["error_by_ranks"] == {"2": 0, "3": 0}
    assert "stand-in" in list(demo.render(result))[-1]
