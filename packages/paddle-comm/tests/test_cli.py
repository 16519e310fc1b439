from typer.testing import CliRunner

from paddle_comm import _cli


def test_the_demo_uses_shared_memory_and_agrees_with_gloo():
    result = _cli.demo.run(print)
    assert result["path"].startswith("shared memory")
    assert [row["agrees"] for row in result["sizes"]] == [True] * 4


def test_without_paddle_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(_cli, "find_spec", lambda name: None)
    result = CliRunner().invoke(_cli.app, ["demo"])
    assert result.exit_code == 2
    assert "paddlepaddle-gpu" in result.stderr
