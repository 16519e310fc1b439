"""Writes and reads each stored format, in the released API: `formats.py FORMAT ACTION FOLDER`.

`write` stores the format in the folder, and then reads it. Either action prints what it has read.
"""

import json
import os
import sys
import time
from pathlib import Path


def quantized_state(folder, writes):
    """Save on two ranks. Load on the same ranks, and take one more step."""
    import torch.multiprocessing

    store = folder / f"store{os.getpid()}"
    torch.multiprocessing.start_processes(resume, (folder, writes, store), 2, start_method="fork")
    return json.loads((folder / "weights.json").read_text())


def resume(rank, folder, writes, store):
    import bitsandbytes
    import torch
    import torch.distributed.checkpoint as dcp
    import torchao.optim
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    from torch_optim_patch import patch

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    weights = {}
    for kind in bitsandbytes.optim.AdamW8bit, torchao.optim.AdamW4bit, torch.optim.Adafactor:
        torch.manual_seed(writes)  # A reader starts from other weights.
        model = fully_shard(torch.nn.Linear(256, 101))
        optimizer, path = patch(kind(model.parameters())), folder / kind.__name__

        def step(seed, model=model, optimizer=optimizer):
            torch.manual_seed(seed)
            model(torch.randn(4, 256)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        for seed in range(3 if writes else 0):
            step(seed)
        state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
        if writes:
            dcp.save(state, checkpoint_id=path)
        else:
            dcp.load(state, checkpoint_id=path)
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
        step(3)
        weights[kind.__name__] = model.weight.full_tensor().flatten()[::37].tolist()
    if rank == 0:
        (folder / "weights.json").write_text(json.dumps(weights))


def model_with_hidden_state(seed):
    import torch

    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    )
    model[2].weight = model[0].weight
    model.cache = {"cos": torch.rand(3, 2).bfloat16().T}
    model.scale = torch.rand(1).item()
    return model


def manifest(folder, writes):
    import tensor_registry

    path, model = folder / "manifest.json", model_with_hidden_state(0)
    if writes:
        path.write_text(tensor_registry.scan(model).manifest().to_json())
    stored = tensor_registry.Manifest.from_json(path.read_text())
    assert not tensor_registry.diff(stored, model)
    return sorted(tensor_registry.diff(stored, model_with_hidden_state(1)))


def saved_model(folder, writes):
    import tensor_registry

    path, model = folder / "model.safetensors", model_with_hidden_state(1)
    if writes:
        tensor_registry.save(model_with_hidden_state(0), path)
    tensor_registry.load(model, path)
    assert not tensor_registry.diff(model_with_hidden_state(0), model)
    return [dict(tensor_registry.scan(model).digests()), model.scale]


def plan(folder, writes):
    import paddle
    from paddle import nn

    import paddle_spmd as ps

    path = folder / "plan.json"
    if writes:
        mlp = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.LayerNorm(16))
        graph = ps.trace(mlp, [paddle.static.InputSpec([8, 16], "float32", "x")], training=True)
        shardings = {"x": ("dp", None), "0.weight": (None, "mp")}
        ps.propagate(graph, ps.Mesh(dp=2, mp=4), shardings, complete=True).save(path)
    stored = ps.Plan.load(path)
    again = ps.propagate(stored.graph, stored.mesh, stored.shardings)
    collectives = [[(c.kind, c.layer, c.bytes) for c in p.collectives] for p in (stored, again)]
    return [
        dict(stored.shardings),
        stored.seconds,
        stored.memory_bytes,
        collectives,
        ps.check(stored),
    ]


def run_log(folder, writes):
    import step_timer

    if writes:
        with step_timer.Recorder(folder / "logs") as recorder:
            for _ in range(40):
                time.sleep(0.03)
                recorder.mark("fetch")
                time.sleep(0.001)
                recorder.mark("forward")
                recorder.step(samples=8, tokens=64)
    report = step_timer.report(folder / "logs")
    keys = "steps", "wall_s", "finished", "step_ms", "rates"
    seconds = {name: report["phases"][name]["seconds"] for name in ("fetch", "forward")}
    return [{key: report[key] for key in keys}, seconds, report["findings"][0]["kind"]]


FORMATS = {
    quantized_state: "torch_optim_patch",
    manifest: "tensor_registry",
    saved_model: "tensor_registry",
    plan: "paddle_spmd",
    run_log: "step_timer",
}

if __name__ == "__main__":
    name, action, folder = sys.argv[1:]
    function = globals()[name]
    source = __import__(FORMATS[function]).__file__
    print(json.dumps({"source": source, "read": function(Path(folder), action == "write")}))
