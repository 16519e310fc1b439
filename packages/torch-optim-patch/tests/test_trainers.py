"""Resuming inside real trainers, with no change but `enable`, on the same and on more ranks."""

import os
from contextlib import closing
from functools import partial
from pkgutil import resolve_name

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from toolkit_testing.trainers import allow_fsdp_on_the_cpu
from torch_optim_patch import enable, patch
from torch_optim_patch._sharding.shard import full_tensor
from torch_optim_patch._trial.training import FixedGradientModel, Trial, update_error

from .rank_pool import RankPool

pytestmark = pytest.mark.slow

SHAPES = [(33, 256), (7, 13), (5,)]
SAVE_AT, STOP_AT = 3, 5

# Each optimizer, and the error that a new world size may cause.
OPTIMIZERS = {
    "SOAP": ("pytorch_optimizer:SOAP", 0),
    "8-bit": ("torchao.optim:AdamW8bit", 0.02),
    "schedulefree": ("schedulefree:AdamWScheduleFree", 0),
}


@pytest.fixture(scope="module")
def enabled():
    with closing(RankPool()) as pool:
        yield lambda world_size, *call: pool(world_size, in_a_launched_job, *call)


def in_a_launched_job(function, *args):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    enable(gather="owner")
    result = function(*args)
    dist.barrier()
    return result


def weights_of(model):
    return [full_tensor(param.detach()).flatten().tolist() for param in model.parameters()]


def shard(model, mesh):
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float64)
    return fully_shard(model, mesh=mesh["data_parallel"], mp_policy=policy)


def check(enabled, folder, job, limit):
    """Run `job(folder, resumes)`, which returns the weights at the save and at the end."""
    start, expected = enabled(2, job, folder, False)
    assert start != expected
    assert enabled(2, job, folder, True)[1] == expected
    assert update_error(start, expected, enabled(3, job, folder, True)[1]) <= limit


def hugging_face(name, state_dict_type, folder, resumes):
    import transformers

    class Record(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model=None, **_):
            seen[state.global_step] = weights_of(model)
            control.should_save = state.global_step == SAVE_AT and not resumes

    allow_fsdp_on_the_cpu()
    torch.manual_seed(resumes)
    sizes = {"vocab_size": 131, "hidden_size": 32, "intermediate_size": 128}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    seen, ids = {}, torch.arange(16)
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        ddp_backend="gloo",
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": state_dict_type},
        max_steps=STOP_AT,
        per_device_train_batch_size=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        transformers.LlamaForCausalLM(config),
        arguments,
        train_dataset=[{"input_ids": ids, "labels": ids}] * 32,
        callbacks=[Record()],
        optimizer_cls_and_kwargs=(resolve_name(name), {"lr": 0.01}),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-{SAVE_AT}" if resumes else None)
    return seen.get(SAVE_AT), seen[STOP_AT]


@pytest.mark.parametrize(
    ("optimizer", "form"),
    [("SOAP", "FULL"), ("SOAP", "SHARDED"), ("8-bit", "FULL"), ("schedulefree", "SHARDED")],
)
def test_hugging_faces_trainer(enabled, tmp_path, optimizer, form):
    job = partial(hugging_face, OPTIMIZERS[optimizer][0], f"{form}_STATE_DICT")
    check(enabled, tmp_path, job, limit=0.1)  # a real model's gradients round with the world size


def lightning_options(is_sharded, strategy, **options):
    from lightning.fabric.plugins.environments import LightningEnvironment

    size = dist.get_world_size()
    options |= {"data_parallel_size": size, "tensor_parallel_size": 1}
    return {
        "accelerator": "cpu",
        "devices": size,
        "strategy": strategy(save_distributed_checkpoint=is_sharded, **options),
        "plugins": [LightningEnvironment()],
    }


def fabric(name, is_sharded, folder, resumes):
    import lightning
    from lightning.fabric.strategies import ModelParallelStrategy

    options = lightning_options(is_sharded, ModelParallelStrategy, parallelize_fn=shard)
    (launcher := lightning.Fabric(**options)).launch()
    model = launcher.setup_module(FixedGradientModel(SHAPES, torch.float32, seed=int(resumes)))
    optimizer = launcher.setup_optimizers(resolve_name(name)(model.parameters(), lr=0.01))
    trial = Trial(list, SHAPES)
    start = trial.train(model, optimizer, range(0 if resumes else SAVE_AT))
    state = {"model": model, "optimizer": optimizer}
    (launcher.load if resumes else launcher.save)(folder / "checkpoint", state)
    return start, trial.finish(model, optimizer)


def lightning_trainer(name, is_sharded, folder, resumes):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = FixedGradientModel(SHAPES, torch.float32, seed=int(resumes))

        def configure_model(self):
            shard(self.model, self.device_mesh)

        def configure_optimizers(self):
            return resolve_name(name)(self.parameters(), lr=0.01)

        def training_step(self, batch):
            return self.model(self.global_step)

        def on_train_epoch_end(self):
            seen[self.global_step] = weights_of(self)
            if self.global_step == SAVE_AT and not resumes:
                self.trainer.save_checkpoint(folder / "checkpoint")

    seen = {}
    trainer = lightning.Trainer(
        **lightning_options(is_sharded, ModelParallelStrategy),
        max_steps=STOP_AT,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=folder,
    )
    trainer.fit(Module(), [torch.zeros(1)], ckpt_path=folder / "checkpoint" if resumes else None)
    return seen.get(SAVE_AT), seen[STOP_AT]


@pytest.mark.parametrize(
    ("optimizer", "is_sharded"), [("SOAP", True), ("SOAP", False), ("8-bit", True)]
)
@pytest.mark.parametrize("job", [lightning_trainer, fabric])
def test_lightning(enabled, tmp_path, job, optimizer, is_sharded):
    name, limit = OPTIMIZERS[optimizer]
    check(enabled, tmp_path, partial(job, name, is_sharded), limit)


def torchtitan(name, patches, folder, resumes):
    """Save and load its container of two optimizers as its `CheckpointManager` does."""
    from torchtitan.components.optimizer import OptimizersContainer, ParamGroupConfig

    class Container(OptimizersContainer):  # torchtitan's way to add an optimizer
        _resolve_optimizer_factory = staticmethod(resolve_name)
        _build_impl_kwargs = staticmethod(lambda config: {})

    lr = torch.tensor(0.01) if "torchao" in name else 0.01
    groups = [
        ParamGroupConfig(pattern=r"\.[01]$", optimizer_name=name, optimizer_kwargs={"lr": lr}),
        ParamGroupConfig(
            pattern=".", optimizer_name="torch.optim:AdamW", optimizer_kwargs={"lr": 0.01}
        ),
    ]
    trial = Trial(list, SHAPES)
    model, _ = trial.build(seed=int(resumes))
    container = Container(OptimizersContainer.Config(param_groups=groups), model_parts=[model])
    for optimizer in {"none": [], "container": [container], "each": container}[patches]:
        patch(optimizer)
    start = trial.train(model, container, range(0 if resumes else SAVE_AT))
    state = {"model": model.state_dict(), "optimizer": container}
    (dcp.load if resumes else dcp.save)(state, checkpoint_id=folder)
    return start, trial.finish(model, container)


@pytest.mark.parametrize("optimizer", ["SOAP", "8-bit"])
def test_torchtitan(enabled, tmp_path, optimizer):
    name, limit = OPTIMIZERS[optimizer]
    check(enabled, tmp_path, partial(torchtitan, name, "none"), limit)


@pytest.mark.parametrize("patches", ["container", "each"])
def test_torchtitan_with_patch_alone(ranks, tmp_path, patches):
    name, limit = OPTIMIZERS["8-bit"]
    check(ranks, tmp_path, partial(torchtitan, name, patches), limit)
