"""Tiny models of many transformers architectures, built from their configs."""

import torch

IDS = torch.arange(3, 15)[None]

_TINY = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "lru_width", "embedding_size"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "n_inner"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "num_decoder_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_head", "num_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "rotary_dim"], 8),
    **dict.fromkeys(["max_position_embeddings", "n_positions"], 128),
    "vocab_size": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LONG = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 8}
_LONG |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}

# By name, the model type and what it needs beyond the tiny sizes.
ARCHITECTURES = {
    name: (name, {})
    for name in [
        "llama",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_moe",
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gptj",
        "gpt_neox",
        "gpt_bigcode",
        "gpt_oss",
        "opt",
        "bloom",
        "falcon",
        "phi",
        "phi3",
        "phimoe",
        "olmo2",
        "olmoe",
        "granite",
        "granitemoe",
        "cohere",
        "starcoder2",
        "stablelm",
        "mpt",
        "mamba",
        "xglm",
        "t5",
        "bart",
        "marian",
        "bert",
        "roberta",
    ]
} | {
    "glm4_moe": ("glm4_moe", _EXPERTS),
    "deepseek_v3": (
        "deepseek_v3",
        _EXPERTS
        | dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim"], 8)
        | dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 8),
    ),
    "recurrent_gemma": ("recurrent_gemma", {"num_hidden_layers": 3}),
    "tied_llama": ("llama", {"tie_word_embeddings": True}),
    "longrope": ("llama", {"rope_parameters": _LONG}),
    "dynamic_rope": (
        "llama",
        {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    ),
}


def auto_class(name):
    import transformers

    if name in ("t5", "bart", "marian"):
        return transformers.AutoModelForSeq2SeqLM
    if name in ("bert", "roberta"):
        return transformers.AutoModelForMaskedLM
    return transformers.AutoModelForCausalLM


def tiny(name, seed, dtype=torch.float32, **settings):
    import copy

    import transformers

    model_type, extra = ARCHITECTURES[name]
    config_class = transformers.CONFIG_MAPPING[model_type]
    known = vars(config_class())
    sizes = {key: value for key, value in _TINY.items() if key in known}
    if name == "marian":
        sizes |= {"decoder_vocab_size": 128}
    config = config_class(**sizes | copy.deepcopy(extra) | settings)
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 0
    torch.manual_seed(seed)
    return auto_class(name).from_config(config, dtype=dtype).eval()


@torch.no_grad()
def logits(model, ids=IDS):
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(ids, **decoder).logits


def serve_traffic(model):
    if model.can_generate():
        model.generate(IDS, max_new_tokens=3, do_sample=False)
    else:
        logits(model)
