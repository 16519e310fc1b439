"""Trains a tiny Llama with a slow callback, and writes what it has counted to truth.json."""

import inspect
import json
import time
from pathlib import Path

import numpy as np
import paddle
from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

BATCH, ACCUMULATION, STEPS, LENGTH = 2, 2, 12, 8
truth = {"seconds": 0.0}
paddle.device.synchronize = lambda device=None: None  # the trainer calls it, and a CPU has none


class Texts(paddle.io.Dataset):
    def __init__(self, size):
        self.rows = np.random.default_rng(0).integers(3, 64, (size, LENGTH))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index], "labels": self.rows[index]}


class Upload(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        start, truth["line"] = time.perf_counter(), inspect.currentframe().f_lineno + 1
        time.sleep(0.2)
        truth["seconds"] += time.perf_counter() - start
        truth["steps"] = state.global_step


config = LlamaConfig(
    vocab_size=64,
    hidden_size=16,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=2,
    pad_token_id=0,
)
config._attn_implementation, config.fuse_rms_norm = "eager", False
arguments = TrainingArguments(
    output_dir="work",
    device="cpu",
    per_device_train_batch_size=BATCH,
    gradient_accumulation_steps=ACCUMULATION,
    num_train_epochs=2,
    evaluation_strategy="epoch",
    save_strategy="epoch",
    amp_master_grad=False,
    report_to=[],
    disable_tqdm=True,
)
samples = BATCH * ACCUMULATION * STEPS
data = {"train_dataset": Texts(samples // 2), "eval_dataset": Texts(4)}
Trainer(LlamaForCausalLM(config), args=arguments, callbacks=[Upload()], **data).train()
truth["counts"] = {"samples": samples, "tokens": samples * LENGTH}
Path("truth.json").write_text(json.dumps(truth))
