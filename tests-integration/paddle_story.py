"""One rank of the Paddle story: `paddle_story.py DEVICE FOLDER`, where the folder has a plan."""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from story_clock import StoryClock

import paddle_comm.nn
import paddle_spmd

VOCABULARY, WIDTH, BATCH, LENGTH = 96, 256, 4, 32
STEPS, SLOW_RANK, DELAY = 20, 1, 5
STYLES = {(None, "mp"): "column", ("mp", None): "row"}


class Decoder(nn.Layer):
    def __init__(self):
        super().__init__()
        block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", normalize_before=True)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.stack = nn.TransformerEncoder(block, 3, nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        causal = paddle.full([LENGTH, LENGTH], -1e4).triu(1)
        return self.head(self.stack(self.embed(ids), causal))


def styles_of(plan):
    """The plan, in the words of paddle-comm's layers."""
    weights = {name.removesuffix(".weight"): spec for name, spec in plan.shardings.items()}
    return {layer: STYLES[spec] for layer, spec in weights.items() if spec in STYLES}


@paddle.no_grad()
def serve(device, folder):
    clock = StoryClock()
    import step_timer

    if device == "cpu":
        paddle.set_device("cpu")
    paddle.distributed.init_parallel_env()
    rank = paddle.distributed.get_rank()
    paddle.seed(0)
    model, batches = (
        Decoder(),
        np.random.default_rng(0).integers(VOCABULARY, size=(STEPS, BATCH, LENGTH)),
    )
    first = paddle.to_tensor(batches[0])
    serial = model(first)

    paddle_comm.nn.shard(model, styles_of(paddle_spmd.Plan.load(folder / "plan.json")))
    communicator = model.stack.layers[0].linear2.communicator
    before = {kind: (count.calls, count.bytes) for kind, count in communicator.counts.items()}
    sharded = model(first)
    counts = {
        kind: np.subtract((count.calls, count.bytes), before.get(kind, 0)).tolist()
        for kind, count in communicator.counts.items()
    }

    with step_timer.Recorder(folder / "logs") as recorder:
        for batch in batches:
            if rank == SLOW_RANK:
                clock.sleep(DELAY)
            ids = paddle.to_tensor(batch)
            recorder.mark("fetch")
            model(ids).numpy()
            if rank != SLOW_RANK:
                clock.sleep(DELAY)  # its wait in the first collective
            recorder.mark("forward")
            recorder.step()

    result = {
        "on_gpu": sharded.place.is_gpu_place(),
        "error": float((sharded - serial).abs().max() / serial.abs().max()),
        "counts": {kind: count for kind, count in counts.items() if count[0]},
    }
    (folder / f"rank{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]))
