"""The `paddle-comm` command."""

from importlib.util import find_spec

from paddle_comm._cli import demo, shell

app = shell.make_app("paddle-comm", "Fast, checked tensor-parallel collectives for Paddle.")


@app.command("demo", epilog="Example: paddle-comm demo --json")
def run_demo(as_json: shell.JsonFlag = False) -> None:
    """All-reduce between two processes through shared memory, timed beside Paddle's gloo."""
    if find_spec("paddle") is None:
        shell.refuse(
            "Paddle is not installed. For CPU: pip install paddlepaddle. For GPU: install "
            "paddlepaddle-gpu 3.3 or later, by https://www.paddlepaddle.org.cn/en/install/quick"
        )
    with shell.progress() as announce:
        result = demo.run(announce)
    shell.emit(result, demo.render, as_json=as_json)
