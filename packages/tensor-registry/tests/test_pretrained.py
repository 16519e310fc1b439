import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import T5ForConditionalGeneration

from tensor_registry import copy, digest, scan

from .places import Box


def prepare_for_serving(model, seed):
    torch.manual_seed(seed)
    quantize_(model, Int8WeightOnlyConfig())
    model.steering = steering = Box(vector=torch.randn(512), strength=torch.rand(()).item())
    model.encoder.final_layer_norm.register_forward_hook(
        lambda module, args, output: output + steering.strength * steering.vector
    )
    return model.eval()


@torch.no_grad()
def test_t5_small_with_int8_weights_gives_the_same_logits():
    source = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    torch.manual_seed(2)
    twin = T5ForConditionalGeneration(type(source.config).from_pretrained("google-t5/t5-small"))
    source, twin = prepare_for_serving(source, 1), prepare_for_serving(twin, 2)
    ids = torch.tensor([[13959, 1566, 12, 2968, 10, 8774, 1]])
    expected = source(input_ids=ids, decoder_input_ids=ids).logits
    assert not torch.equal(twin(input_ids=ids, decoder_input_ids=ids).logits, expected)

    copy(source, twin)

    digests = scan(twin).digests()
    assert digests == scan(source).digests()
    assert sum(path.endswith(".qdata") for path in digests) == 97
    assert digests["steering.vector"] == digest(source.steering.vector)
    assert torch.equal(twin(input_ids=ids, decoder_input_ids=ids).logits, expected)
