"""A checkpoint whose experts transformers fuses as it loads them."""

from transformers import MixtralConfig, MixtralForCausalLM

config = MixtralConfig(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=8,
)
MixtralForCausalLM(config).save_pretrained("checkpoint")
