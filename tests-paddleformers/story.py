"""A PaddleFormers training script: `story.py DEVICE MODEL SETTINGS OUTPUT`.

It takes its parallelism from the settings that `paddle-spmd tune` prints, and imports none of the
packages. Each rank leaves its losses, and what its tensor-parallel group carried in the last step.
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
import yaml
from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

BATCH, LENGTH, STEPS = 4, 16, 12
# By a group's method, the collective's kind and the position of its input.
METHODS = {
    "all_reduce": ("all_reduce", 0),
    "all_reduce_on_calc_stream": ("all_reduce", 0),
    "all_gather_into_tensor": ("all_gather", 1),
    "all_gather_into_tensor_on_calc_stream": ("all_gather", 1),
    "reduce_scatter_tensor": ("reduce_scatter", 1),
    "reduce_scatter_tensor_on_calc_stream": ("reduce_scatter", 1),
}


class Witness(TrainerCallback):
    def __init__(self):
        self.losses, self.calls = [], []

    def on_train_begin(self, args, *_, **__):
        if args.tensor_model_parallel_size > 1:
            topology = paddle.distributed.fleet.get_hybrid_communicate_group()
            for name in METHODS:
                self.count(topology.get_model_parallel_group().process_group, name)

    def count(self, group, name):
        method, (kind, position) = getattr(type(group), name), METHODS[name]

        def counted(caller, *arguments, **options):
            if caller is group:
                self.calls.append((kind, list(arguments[position].shape)))
            return method(caller, *arguments, **options)

        setattr(type(group), name, counted)

    def on_step_begin(self, *_, **__):
        self.calls.clear()

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.losses.append(logs["loss"])


def main(device, pretrained, settings, output):
    _, trainer_part, model_part, _ = Path(settings).read_text().split("\n# ")
    trainer_settings, model_settings = (
        yaml.safe_load(part.partition("\n")[2]) for part in (trainer_part, model_part)
    )
    arguments = TrainingArguments(
        output_dir=output,
        device=device,
        do_train=True,
        max_steps=STEPS,
        learning_rate=1e-2,
        adam_epsilon=1e-4,  # so that rounding in a tiny gradient is not blown up to a whole step
        logging_steps=1,
        save_strategy="no",
        dataloader_shuffle=False,
        report_to="none",
        **trainer_settings,
    )
    config = LlamaConfig.from_pretrained(pretrained)
    config.update(model_settings)
    config.fuse_rms_norm, config.max_sequence_length = device == "gpu", LENGTH
    config.sequence_parallel = arguments.sequence_parallel
    config.tensor_model_parallel_size = max(arguments.tensor_model_parallel_size, 1)
    config.tensor_parallel_rank = arguments.tensor_parallel_rank
    config.tensor_parallel_output = True
    model = LlamaForCausalLM.from_pretrained(pretrained, config=config, dtype="float32")

    rows = np.random.default_rng(0).integers(3, config.vocab_size, [BATCH * STEPS, LENGTH + 1])
    examples = [{"input_ids": row[:-1], "labels": row[1:]} for row in rows]
    witness = Witness()
    Trainer(model=model, args=arguments, train_dataset=examples, callbacks=[witness]).train()
    seen = {"losses": witness.losses, "calls": witness.calls}
    Path(output, f"rank{arguments.process_index}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
