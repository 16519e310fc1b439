import json

import pytest
from typer.testing import CliRunner

from tensor_registry._cli import app, demo


@pytest.mark.parametrize("int8", [True, False])
def test_the_demo_copies_what_state_dict_leaves_stale(monkeypatch, int8):
    if not int8:
        monkeypatch.setattr(demo, "find_spec", lambda name: None)
    result = json.loads(CliRunner().invoke(app, ["demo", "--json"]).stdout)
    assert result["int8"] is int8
    peer, ours = result["methods"].values()
    assert ours == {"stale": [], "largest_logit_difference": 0}
    assert len(peer["stale"]) == 5
    assert peer["largest_logit_difference"] > 0
    assert "_forward_hooks[#0]" in CliRunner().invoke(app, ["demo"]).stdout
