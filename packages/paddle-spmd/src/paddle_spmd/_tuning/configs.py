"""Translates a Hugging Face or PaddleFormers `config.json` to the fields of a `ModelSpec`."""

import json
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any

_MAX_BYTES = 2**24
_REQUIRED = object()
_MAX_LAYERS = 10_000

Fields = dict[str, Any]


class _Config:
    """A config's values, each looked up under any of its spellings. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def get(self, names: str, default: Any = None) -> Any:
        found = (self.values.get(name) for name in names.split())
        return next((value for value in found if value is not None), default)

    def size(self, names: str, default: Any = _REQUIRED, *, least: int = 1) -> int:
        value = self.get(names, default)
        spelled = " or ".join(map(repr, names.split()))
        if value is _REQUIRED:
            raise ValueError(f"the {self.get('model_type')} config has no {spelled}. Add it.")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or value < least:
            raise ValueError(f"{spelled} must be a whole number from {least} up, not {value!r}")
        return value

    def flag(self, names: str, default: bool = False) -> bool:
        value = self.get(names, default)
        if value not in (True, False):
            raise ValueError(f"{names.split()[0]!r} must be true or false, not {value!r}")
        return bool(value)

    @property
    def layers(self) -> int:
        layers = self.size("num_hidden_layers n_layer n_layers num_layers")
        if layers > _MAX_LAYERS:
            raise ValueError(f"the config has {layers:,} layers, and the limit is {_MAX_LAYERS:,}")
        return layers


def _gpt2(config: _Config) -> Fields:
    hidden = config.size("n_embd hidden_size d_model")
    heads = config.size("n_head num_attention_heads n_heads")
    ffn_size = config.size("expansion_ratio", 4) * hidden
    return {
        "hidden_size": hidden,
        "layers": config.layers,
        "heads": heads,
        "kv_heads": heads,
        "head_dim": hidden // heads,
        "ffn_size": config.size("n_inner intermediate_size ffn_hidden_size", ffn_size),
        "vocab_size": config.size("vocab_size"),
        "gated": False,
        "tied": config.flag("tie_word_embeddings", True),
        "positions": config.size("n_positions max_position_embeddings max_seq_len n_ctx", 1024),
        "biases": ("qkv", "out", "mlp", "norm"),
        "dropout": bool(config.get("resid_pdrop hidden_dropout_prob", 0.1)),
    }


def _llama_style(config: _Config, *, tied: bool = False, head_dim: int = 0, **more: Any) -> Fields:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    biases: tuple[str, ...] = ()
    if config.flag("attention_bias use_bias"):
        biases += ("qkv", "out")
    if config.flag("mlp_bias use_bias"):
        biases += ("mlp",)
    return {
        "hidden_size": hidden,
        "layers": config.layers,
        "heads": heads,
        "kv_heads": config.size("num_key_value_heads", heads),
        "head_dim": config.size("head_dim", head_dim or hidden // heads),
        "ffn_size": config.size("intermediate_size"),
        "vocab_size": config.size("vocab_size"),
        "tied": config.flag("tie_word_embeddings", tied),
        "biases": biases,
        **more,
    }


def _experts(config: _Config, layers: range | list[int], shared: int = 0) -> Fields:
    """`shared` is the number of experts that every token passes through."""
    width = config.size("moe_intermediate_size intermediate_size")
    return {
        "experts": config.size("num_local_experts num_experts n_routed_experts moe_num_experts"),
        "experts_per_token": config.size("num_experts_per_tok moe_k experts_per_token"),
        "expert_ffn_size": width,
        "shared_ffn_size": config.size("shared_expert_intermediate_size", shared * width, least=0),
        "expert_layers": tuple(layers),
    }


def _qwen_experts(config: _Config) -> Fields:
    step, dense = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers", ())
    return _experts(config, [i for i in range(step - 1, config.layers, step) if i not in dense])


def _deepseek_experts(config: _Config) -> Fields:
    if config.get("n_routed_experts") is None:
        return {}
    first, step = config.size("first_k_dense_replace", 0, least=0), config.size("moe_layer_freq", 1)
    layers = [index for index in range(first, config.layers) if index % step == 0]
    return _experts(config, layers, config.size("n_shared_experts", 0, least=0))


def _ernie_moe(config: _Config) -> Fields:
    first = config.size("moe_layer_start_index", 1, least=0)
    last, step = (
        config.size("moe_layer_end_index", -1, least=-1),
        config.size("moe_layer_interval", 1),
    )
    end = config.layers if last == -1 else min(last + 1, config.layers)
    layers = [index for index in range(first, end) if (index + 1) % step == 0]
    shared = config.size("moe_num_shared_experts", 2, least=0)
    return _llama_style(config, tied=True) | _experts(config, layers, shared)


def _deepseek_latent(config: _Config) -> Fields:
    rope = config.size("qk_rope_head_dim", 64)
    has_query_rank = config.values.get("q_lora_rank", True) is not None
    return _llama_style(config, fused=False, **_deepseek_experts(config)) | {
        "kv_heads": config.size("num_attention_heads"),
        "head_dim": config.size("qk_nope_head_dim", 128) + rope,
        "value_head_dim": config.size("v_head_dim", 128),
        "q_rank": config.size("q_lora_rank", 1536, least=0) if has_query_rank else 0,
        "kv_rank": config.size("kv_lora_rank", 512),
        "rope_dim": rope,
    }


def _qwen1(config: _Config) -> Fields:
    # Its `intermediate_size` counts the gate and the value together.
    return _llama_style(config, biases=("qkv",), ffn_size=config.size("intermediate_size") // 2)


def _glm4_moe(config: _Config) -> Fields:
    return _llama_style(
        config,
        biases=("qkv",) if config.flag("attention_bias") else (),
        qk_norm=config.flag("use_qk_norm"),
        **_deepseek_experts(config),
    )


def _every_layer(config: _Config) -> Fields:
    return _experts(config, range(config.layers))


_FAMILIES: dict[str, Callable[[_Config], Fields]] = {
    "gpt2": _gpt2,
    "gpt": _gpt2,
    "mpt": lambda c: _gpt2(c) | {"biases": (), "positions": 0, "dropout": False},
    "llama": lambda c: _llama_style(c, fused=False),
    "mistral": _llama_style,
    "mixtral": lambda c: _llama_style(c, **_every_layer(c)),
    "phi3": _llama_style,
    "qwen": _qwen1,
    "qwen2": lambda c: _llama_style(c, biases=("qkv",)),
    "qwen2_moe": lambda c: _llama_style(c, biases=("qkv",), shared_gate=True, **_qwen_experts(c)),
    "qwen3": lambda c: _llama_style(c, head_dim=128, qk_norm=True),
    "qwen3_moe": lambda c: _llama_style(c, qk_norm=True, **_qwen_experts(c)),
    "ernie4_5": lambda c: _llama_style(c, tied=True, head_dim=128),
    "ernie4_5_moe": _ernie_moe,
    "deepseek": lambda c: _llama_style(c, **_deepseek_experts(c)),
    "deepseek_v2": _deepseek_latent,
    "deepseek_v3": _deepseek_latent,
    "kimi_k2": _deepseek_latent,
    "glm4_moe": _glm4_moe,
    "gpt_oss": lambda c: _llama_style(
        c, head_dim=64, fused=False, biases=("qkv", "out", "mlp"), **_every_layer(c)
    ),
}


def fields_of(source: object) -> Fields:
    """Return the arguments of `ModelSpec` for a config: a mapping, a path or a config object."""
    if isinstance(source, str | PathLike):
        source = _read(Path(source))
    elif hasattr(source, "to_dict"):
        source = {"model_type": getattr(source, "model_type", None), **source.to_dict()}
    if not isinstance(source, Mapping):
        raise ValueError(
            f"expected a config as a dict or as the path of a config.json, not {source!r:.60}"
        )
    config = _Config(source)
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _FAMILIES:
        raise ValueError(_unknown_type(kind, source))
    return _FAMILIES[kind](config) | {"name": kind, "omissions": _omissions(config)}


def _unknown_type(kind: object, values: Mapping[str, Any]) -> str:
    known = ", ".join(sorted(_FAMILIES))
    if kind is None:
        return f"the config has no 'model_type'. Add one of these: {known}."
    hint = "".join(
        f" Did you mean {name!r}?" for name in get_close_matches(str(kind), _FAMILIES, 1)
    )
    if "text_config" in values:
        hint = " To plan its language model alone, pass the config's 'text_config'."
    return (
        f"the model_type {kind!r} is not known, so the shapes of its attention and its MLP are "
        f"missing.{hint} If its layers are like those of a known type, set model_type to that: "
        f"{known}. Otherwise give the sizes to ModelSpec itself."
    )


def _omissions(config: _Config) -> tuple[str, ...]:
    found = []
    if config.get("num_nextn_predict_layers"):
        found.append("The layers for multi-token prediction are left out.")
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        found.append("Sliding-window attention is priced as full causal attention.")
    if config.get("quantization_config"):
        found.append("The config's quantization is ignored: weights are priced at 16 bits.")
    return tuple(found)


def _read(path: Path) -> Any:
    file = path / "config.json" if path.is_dir() else path
    with file.open("rb") as stream:
        content = stream.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ValueError(f"{file} is too large to be a config. Name the model's config.json.")
    try:
        return json.loads(content)  # in any encoding that an editor saves
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not a config, since it is not JSON: {error}") from None
