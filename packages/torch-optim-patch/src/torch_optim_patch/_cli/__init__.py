"""The `torch-optim-patch` command."""

from torch_optim_patch._cli import shell

app = shell.make_app(
    "torch-optim-patch", "Optimizers that save, resume and reshard correctly under FSDP2."
)


@app.command("demo", epilog="Example: torch-optim-patch demo --json")
def run_demo(as_json: shell.JsonFlag = False) -> None:
    """Train uneven shards on 2 CPU ranks, resume on 2 and on 3, and compare with no break."""
    from torch_optim_patch._cli import demo  # loads FSDP and DCP, which --help can do without

    with shell.progress() as announce:
        result = demo.run(announce)
    shell.emit(result, demo.render, as_json=as_json)
