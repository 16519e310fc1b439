"""The `tune` command. Its work is imported inside the function, so that `--help` stays fast."""

from dataclasses import fields, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paddle_spmd._cli import options, shell, units
from paddle_spmd._cli.refusal import refusing
from paddle_spmd._planning.cluster import LINKS, PRESETS, Cluster, find_link
from paddle_spmd._planning.files import write_atomically

if TYPE_CHECKING:
    from paddle_spmd._tuning.layout import Layout


def _pin(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Pins", show_default=False)


def _hardware(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Your hardware")


def tune(
    config: Annotated[
        str, typer.Argument(help="A Hugging Face or PaddleFormers config.json, or its folder.")
    ],
    devices: Annotated[int, typer.Option(help="How many devices the job has.")],
    cluster: Annotated[str, typer.Option(help=f"One of {', '.join(PRESETS)}.")],
    global_batch: Annotated[int, typer.Option(help="The sequences in an optimizer step.")],
    seq_len: Annotated[int, typer.Option(help="The tokens in a sequence.")],
    dp: Annotated[int | None, _pin("The data-parallel degree.")] = None,
    tp: Annotated[int | None, _pin("The tensor-parallel degree.")] = None,
    pp: Annotated[int | None, _pin("The pipeline's stages.")] = None,
    vpp: Annotated[int | None, _pin("The interleaved chunks on each stage.")] = None,
    cp: Annotated[int | None, _pin("The context-parallel degree.")] = None,
    ep: Annotated[int | None, _pin("The expert-parallel degree.")] = None,
    zero: Annotated[int | None, _pin("The ZeRO stage, from 0 to 3.")] = None,
    recompute: Annotated[str | None, _pin("none, selective or full.")] = None,
    micro_batch: Annotated[int | None, _pin("The sequences in a forward pass.")] = None,
    sequence_parallel: Annotated[bool | None, _pin("Shard the activations over tp.")] = None,
    flash_attention: Annotated[bool | None, _pin("On unless turned off.")] = None,
    fp32_gradients: Annotated[bool | None, _pin("On unless turned off.")] = None,
    memory: Annotated[str | None, _hardware("A device's usable memory, such as 94GB.")] = None,
    devices_per_node: Annotated[int | None, _hardware("How many devices share a node.")] = None,
    network: Annotated[
        str | None, _hardware(f"The link between nodes: one of {', '.join(LINKS)}.")
    ] = None,
    measured: Annotated[
        str | None,
        _hardware(
            "Calibrate to a step of yours, as LAYOUT:SECONDS, such as dp=8,tp=8,zero=1:19.5."
        ),
    ] = None,
    measured_batch: Annotated[
        int | None, _hardware("The global batch of that step, if it differs.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many layouts to list.")] = 5,
    html: options.Html = None,
    as_json: shell.JsonFlag = False,
) -> None:
    """Choose how to train a decoder on some GPUs. Exits with 1 if no layout fits."""
    typed = dict(locals())

    from paddle_spmd._cli import tune_report
    from paddle_spmd._cli.tune_html import render_page
    from paddle_spmd._tuning import tune as tuner
    from paddle_spmd._tuning.estimate import calibrate, make_job
    from paddle_spmd._tuning.layout import Layout
    from paddle_spmd._tuning.model_spec import ModelSpec

    pins = {pin.name: typed[pin.name] for pin in fields(Layout) if typed[pin.name] is not None}
    page = options.output_path(html)
    with refusing():
        model = ModelSpec.from_config(shell.expand_path(config))
        changes: dict[str, Any] = {
            "memory_bytes": None if memory is None else units.parse_size(memory),
            "devices_per_node": devices_per_node,
            "network": None if network is None else find_link(network),
        }
        given = {name: value for name, value in changes.items() if value is not None}
        hardware = replace(Cluster.preset(cluster), **given)
        if measured is not None:
            batch = global_batch if measured_batch is None else measured_batch
            step = _measurement(measured)
            hardware = calibrate(
                model, *step, cluster=hardware, global_batch=batch, seq_len=seq_len
            )
        elif measured_batch is not None:
            raise ValueError("--measured-batch describes the step of --measured. Give that too.")
        job = make_job(model, hardware, global_batch, seq_len)
        tuning = tuner.run(job, devices, pins, is_exhaustive=True)
        enough = None if tuning.ranked else tuner.devices_that_fit(job, devices, pins)
        speed = None if measured is None else hardware.flops / Cluster.preset(cluster).flops
        result = tune_report.summarize(job, cluster, tuning, enough=enough, speed=speed, top=top)
        if page:
            write_atomically(page, render_page(result, tuning).encode(errors="replace"))
    shell.emit(result, tune_report.render, as_json=as_json)
    if not tuning.ranked:
        raise typer.Exit(1)


def _measurement(text: str) -> tuple["Layout", float]:
    """Parse a layout, as `tune` prints one, and its time after a colon."""
    from paddle_spmd._cli import parsing
    from paddle_spmd._tuning.layout import Layout

    layout, _, seconds = text.rpartition(":")
    items = (item.partition("=") for item in layout.replace(" ", "").split(","))
    chosen: dict[str, Any] = {
        name.replace("-", "_"): parsing.attribute(value) if equals else True
        for name, equals, value in items
    }
    try:
        return Layout(**chosen), float(seconds.strip().removesuffix("s"))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"a measurement is LAYOUT:SECONDS, such as dp=8,tp=8,zero=1,sequence_parallel:19.5, "
            f"not {text!r} ({str(error).removeprefix('Layout.__init__() ')})"
        ) from None
