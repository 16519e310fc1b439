"""Places where a model keeps state. Each builder gives what to hold, and how to read it back."""

import array
import collections
import enum
import functools
import itertools
import types
import weakref

import torch
from torch import nn

COPIED, REFUSED = {}, {}
_OWNERS = []


def copied(builder):
    COPIED[builder.__name__] = builder
    return builder


def refused(path):
    def register(builder):
        REFUSED[builder.__name__] = builder, path
        return builder

    return register


def build(builder, seed):
    """A model, and a function that reads its state in the way that its `forward` would."""
    torch.manual_seed(seed)
    model = nn.Module()
    model.held, read = builder()
    return model, lambda: torch.as_tensor(read(model.held)).detach().clone()


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def get(self):
        return self.t


WRAPS = [
    list,
    tuple,
    lambda items: {object(): item for item in items},
    lambda items: Box(**{f"a{i}": item for i, item in enumerate(items)}),
    lambda items: lambda: items,
    lambda items: {Box(items=items)},
]
"""Ways to hold a list of objects, for random graphs."""


def rand(*shape):
    return torch.randn(shape or (8,))


def is_source():
    return torch.initial_seed() == 1


def flat(tensors):
    return torch.cat([tensor.flatten().double() for tensor in tensors])


def run(layer):
    return layer, lambda layer: layer(torch.linspace(-1, 1, 64).view(2, 32))


@copied
def tied_parameters():
    layers = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    layers[1].weight = layers[0].weight
    return run(layers)


@copied
def nested_containers():
    held = Box(cache={torch.float32: [(collections.deque([rand()]),)]})
    held.me = held
    return held, lambda box: box.me.cache[torch.float32][0][0][0]


@copied
def keys_of_every_kind():
    keys = [Box(), enum.Enum("Kind", "A").A, (1, "a"), (Box(),), int, None, 2.5]
    return {key: rand() for key in keys}, lambda table: flat(table.values())


@copied
def tensor_as_key():
    return {rand(): "name"}, lambda table: next(iter(table))


class Slotted:
    __slots__ = ("__scale", "never_set", "t")

    def __init__(self):
        self.t, self.__scale = rand(), rand(1).item()

    def get(self):
        return self.t * self.__scale


@copied
def slots():
    return Slotted(), Slotted.get


@copied
def set_members():
    return {rand(2), rand(2), rand(3), "name"}, lambda s: flat(s - {"name"}).sort().values


@copied
def containers_written_in_c():
    held = types.MappingProxyType({"t": itertools.repeat(rand())})
    return held, lambda proxy: next(proxy["t"])


@copied
def module_in_plain_object():
    return Box(layer=nn.Linear(8, 8)), lambda box: box.layer(torch.ones(8))


@copied
def attribute_of_parameter():
    weight = nn.Parameter(rand())
    weight.quant_state = Box(absmax=rand())
    return weight, lambda weight: weight * weight.quant_state.absmax


@copied
def class_attribute():
    return type("Kernel", (), {"table": rand()})(), lambda kernel: kernel.table


@copied
def closure_and_defaults():
    t, scale, a, b = rand(), rand(1).item(), rand(), rand()
    return (lambda a=a, *, b=b: t * scale + a * b), lambda function: function()


@copied
def partial_and_bound_method():
    held = functools.partial(torch.mul, rand(), other=rand()), Box(t=rand()).get
    return held, lambda functions: functions[0]() + functions[1]()


@copied
def forward_hook():
    layer, steering = nn.Linear(32, 32), rand(32)
    layer.register_forward_hook(lambda module, args, output: output + steering)
    return run(layer)


@copied
def weak_references():
    _OWNERS.extend([Box(t=rand()), Box(t=rand())])
    held = weakref.ref(_OWNERS[-1]), weakref.proxy(_OWNERS[-2]), weakref.proxy(Box())
    return held, lambda references: references[0]().t + references[1].t


@copied
def weight_norm():
    return run(nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)))


@copied
def views():
    base = rand(12, 4)
    last = rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    return [base[:4], base, base[2:].T, last, rand(1, 8).expand(4, 8), rand().unfold(0, 3, 1)], flat


@copied
def other_strides():
    return rand(4, 4, 4).permute((1, 0, 2) if is_source() else (2, 1, 0)), lambda t: t


@copied
def interleaved_in_the_target_only():
    base = rand(4, 4)
    return [rand(4, 2), rand(4, 2)] if is_source() else [base[:, :2], base[:, 2:]], flat


@copied
def conjugate_bit():
    t = torch.complex(rand(), rand())
    return t if is_source() else t.conj(), lambda t: t.resolve_conj()


@copied
def odd_dtypes():
    fp8 = rand(4, 4).to(torch.float8_e4m3fn).T
    return [rand(1)[0], torch.empty(0), fp8, rand(33) > 0, rand(9).bfloat16()[1:]], flat


@copied
def inference_tensor():
    with torch.inference_mode():
        return rand(), lambda t: t


@copied
def sparse_and_mkldnn():
    matrix = torch.diag(rand())[torch.randperm(8)]
    held = [matrix.to_sparse(), matrix.to_sparse_csr(), matrix.to_sparse_csc(), matrix.to_mkldnn()]
    return held, lambda tensors: flat(tensor.to_dense() for tensor in tensors)


@copied
def nested_tensors():
    layouts = torch.strided, torch.jagged
    held = [torch.nested.nested_tensor([rand(2), rand(3)], layout=layout) for layout in layouts]
    return held, lambda tensors: flat(row for tensor in tensors for row in tensor.unbind())


def _torchao(config):
    from torchao import quantization

    layers = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    quantization.quantize_(layers, getattr(quantization, config)())
    return run(layers)


@copied
def torchao_int8():
    return _torchao("Int8WeightOnlyConfig")


@copied
def torchao_float8():
    return _torchao("Float8WeightOnlyConfig")


class Scaled(torch.Tensor):
    pass


@copied
def subclass_with_storage():
    t = rand().as_subclass(Scaled)
    t.scale = rand()
    return t, lambda t: t.as_subclass(torch.Tensor) * t.scale


@copied
def arrays_and_floats():
    held = [
        rand().numpy().copy(),
        array.array("f", rand().tolist()),
        *rand(2).numpy(),
        rand(1).item(),
    ]
    return held, lambda values: flat(map(torch.tensor, values))


@copied
def float_where_the_target_has_an_integer():
    return Box(scale=0.5 if is_source() else 1), lambda box: box.scale


@refused("held")
def other_shape():
    return rand(2, 8) if is_source() else rand(8, 2), torch.flatten


@refused("held")
def other_dtype():
    return rand() if is_source() else rand().double(), torch.flatten


@refused("held[1]")
def meta_in_the_target():
    return [rand(), rand() if is_source() else torch.empty(8, device="meta")], lambda ts: ts[0]


@refused("held[1]")
def freed_storage_in_the_target():
    held = [rand(), rand()]
    if not is_source():
        held[1].untyped_storage().resize_(0)
    return held, lambda tensors: tensors[0]


@refused("held['cos']")
def cache_that_only_the_target_has_filled():
    return {"t": rand()} | ({} if is_source() else {"cos": rand()}), lambda d: flat(d.values())


@refused("held[1]")
def tied_in_the_target_only():
    return [rand(), rand()] if is_source() else [rand()] * 2, flat


@refused("held")
def expanded_in_the_target_only():
    return rand(4, 8) if is_source() else rand(8).expand(4, 8), torch.flatten


@refused("held.2")
def another_layer_repeated():
    layers = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    return run(layers.append(layers[0 if is_source() else 1]))


@refused("held[1].keys[#0]")
def object_keys_in_another_order():
    layers = [nn.Linear(1, 1), nn.Linear(1, 1)]
    scales = {layer: rand() for layer in (layers if is_source() else layers[::-1])}
    return (layers, scales), lambda held: held[1][held[0][0]]


@refused("held[#1 after 10]")
def cache_filled_in_another_order():
    cached = functools.lru_cache(lambda size: rand())
    for size in (10, 20) if is_source() else (20, 10):
        cached(size)
    return cached, lambda cached: cached(10)


@refused("held[1]")
def float_in_a_tuple():
    return (rand(), rand(1).item()), lambda pair: pair[0] * pair[1]


@refused("held.scale")
def float_that_the_target_lacks():
    return Box(t=rand(), scale=0.5 if is_source() else None), Box.get


@refused("held")
def read_only_array():
    values = rand().numpy().copy()
    values.flags.writeable = False
    return values, lambda values: values.copy()


@refused("held{Box}.t")
def set_members_that_look_alike():
    return {Box(name=name, t=rand()) for name in "ab"}, lambda boxes: flat(b.t for b in boxes)


@refused("held.scales")
def quantized_per_channel():
    scales, zeros = rand(4).abs().double() + 0.02, torch.zeros(4).long()
    return torch.quantize_per_channel(rand(4, 8), scales, zeros, 0, torch.qint8), torch.dequantize


@refused("held.0._packed_params._packed_params.__getstate__()[0].int_repr")
def packed_quantized_linear():
    return run(torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(32, 32))))
