"""Spells a layout for PaddleFormers 1.2 and for fleet, and knows which layouts they rule out."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from paddle_spmd._tuning.layout import Layout, chunk_layers
from paddle_spmd._tuning.model_spec import ModelSpec


def objections(model: ModelSpec, layout: Layout) -> Iterator[str]:
    """Yield each reason why Paddle or PaddleFormers would not run a layout as it is modelled."""
    tp, pp, ep, zero = layout.tp, layout.pp, layout.ep, _zero(layout)
    if tp > model.kv_heads:
        yield (
            f"tp={tp} is more ranks than the {model.kv_heads} KV heads. PaddleFormers refuses "
            "that, and check reports it as a hazard. The estimate is for replicated KV heads."
        )
    widths = {"vocab_size": model.vocab_size, "shared_ffn_size": model.shared_ffn_size}
    if len(model.expert_layers) < model.layers:
        widths["ffn_size"] = model.ffn_size
    if ep == 1:
        widths["expert_ffn_size"] = model.expert_ffn_size
    for name, width in widths.items():
        if width % tp:
            yield (
                f"tp={tp} does not divide the {name} of {width}. Fleet refuses uneven shards, and "
                f"check reports them as a hazard. Pad it to {width + -width % tp}."
            )
    if pp > 1 and zero > 1:
        yield f"PaddleFormers refuses a pipeline with zero={zero}. Use zero=1."
    if tp > 1 and zero == 3:
        yield "PaddleFormers refuses tensor parallelism with zero=3. Use zero=2."
    if layout.vpp > 1 and pp == 2:
        yield "Paddle interleaves only a pipeline of more than 2 stages."
    if layout.cp > 1 and ep == 1:
        yield "Fleet builds context-parallel groups only together with expert parallelism."
    if layout.recompute == "selective":
        yield (
            "Most of PaddleFormers' own models ignore selective recomputation, and then need the "
            "memory of recompute=none."
        )
    if ep > 1 and not zero and layout.dp * layout.cp > 1:
        yield "PaddleFormers refuses expert parallelism with unsharded replicas. Use zero=1."
    if ep > 1 and zero > 1:
        yield f"Fleet shards experts' state only at zero=1, and not at zero={zero}."
    if ep > 1 and ep % tp:
        yield f"PaddleFormers needs ep={ep} to be a multiple of tp={tp}."
    if ep > 1 and tp > 1 and not layout.sequence_parallel:
        yield "Without sequence parallelism, the devices of tp all send the same tokens to experts."


def _zero(layout: Layout) -> int:
    """Return the ZeRO stage in effect: one replica has nothing to shard over."""
    return layout.zero if layout.dp * layout.cp > 1 else 0


def can_clip(layout: Layout) -> bool:
    """Return whether PaddleFormers' trainer can clip the gradients.

    Under fleet's optimizer, it looks for the clip in the wrapper that float32 gradients add.
    """
    zero = _zero(layout)
    has_fleet_optimizer = layout.pp > 1 or zero == 1 or (not zero and layout.tp * layout.cp > 1)
    return layout.fp32_gradients or not has_fleet_optimizer


def trainer_arguments(layout: Layout, global_batch: int) -> dict[str, Any]:
    zero = _zero(layout)
    arguments: dict[str, Any] = {
        "per_device_train_batch_size": layout.micro_batch,
        "gradient_accumulation_steps": global_batch // (layout.dp * layout.micro_batch),
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "sequence_parallel": layout.sequence_parallel and layout.tp > 1,
        "sharding": f"stage{zero}" if zero else "",
    }
    if zero:
        arguments["sharding_parallel_size"] = layout.dp * layout.cp
        arguments["split_param"] = zero == 1 and layout.fp32_gradients  # it needs both
        if layout.pp > 1:
            arguments["hybrid_parallel_topo_order"] = "pp_first"
        elif zero < 3:
            arguments[f"stage{zero}_overlap"] = True
    if layout.tp > 1:
        overlap = "sp_async_reduce_scatter" if layout.sequence_parallel else "mp_async_allreduce"
        arguments[overlap] = True
    if layout.cp > 1:
        arguments["context_parallel_size"] = layout.cp
    if layout.ep > 1:
        arguments |= {"use_expert_parallel": True, "expert_model_parallel_size": layout.ep}
    if layout.recompute == "full":
        arguments["recompute_granularity"] = "full"
        arguments |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    elif layout.recompute == "selective":
        arguments["recompute_granularity"] = "selective"
        arguments["recompute_modules"] = ["norm"] if layout.flash_attention else ["core_attn"]
    if not can_clip(layout):
        arguments["max_grad_norm"] = 0.0
    return arguments | {
        "bf16": True,
        "fp16_opt_level": "O2",
        "amp_master_grad": layout.fp32_gradients,
    }


def model_arguments(model: ModelSpec, layout: Layout) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "_attn_implementation": "flashmask" if layout.flash_attention else "eager"
    }
    if layout.vpp > 1:
        arguments["virtual_pipeline_model_parallel_size"] = layout.vpp
        if padding := -model.layers % (layout.pp * layout.vpp):
            arguments["num_empty_layers_add_in_tail"] = padding
    elif model.layers % layout.pp:
        # These are positions among the pipeline's layers, of which the embedding is the first.
        ends = accumulate(chunk_layers(model.layers, layout.pp, 1)[:-1])
        arguments["pp_seg_method"] = str([0, *(end + 1 for end in ends)])
    return arguments


def hybrid_configs(layout: Layout) -> dict[str, Any]:
    replicas, is_sharded = layout.dp * layout.cp, _zero(layout) > 0
    configs: dict[str, Any] = {
        "dp_degree": 1 if is_sharded else replicas,
        "mp_degree": layout.tp,
        "pp_degree": layout.pp,
        "sharding_degree": replicas if is_sharded else 1,
    }
    order = ["dp", "pp", "sharding", "sep", "mp"]
    if layout.cp > 1:
        configs["cp_degree"] = layout.cp
    if layout.ep > 1:
        configs["ep_degree"] = layout.ep
        configs["moe_sharding_degree"] = replicas * layout.tp // layout.ep
        order = ["dp", "pp", "moe_sharding", "cp", "sharding", "sep", "ep", "mp"]
    return configs | {"order": order}
