"""The `tensor-registry` command."""

from tensor_registry._cli import demo, shell

app = shell.make_app(
    "tensor-registry", "Find every tensor of a PyTorch model; digest, compare and copy it exactly."
)


@app.command("demo", epilog="Example: tensor-registry demo --json")
def run_demo(as_json: shell.JsonFlag = False) -> None:
    """Copy a transformer with hidden state into a differently seeded twin, beside state_dict."""
    with shell.progress() as announce:
        result = demo.run(announce)
    shell.emit(result, demo.render, as_json=as_json)
