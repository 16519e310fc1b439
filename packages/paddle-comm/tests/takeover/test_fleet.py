"""Fleet's kinds of parallelism, and their mixes, train as one rank does."""

import warnings

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel as mp
from paddle.distributed.fleet.layers.mpu.mp_layers import ParallelMultiLabelCrossEntropy
from paddle.distributed.fleet.utils import mix_precision_utils
from paddle.distributed.fleet.utils import sequence_parallel_utils as sp
from paddle.distributed.fsdp.fully_shard import fully_shard
from paddle.incubate.distributed.fleet import recompute_hybrid

from .serial import (
    ROWS,
    STEPS,
    WIDTH,
    assert_close,
    assert_same_weights,
    batches,
    default_dtype,
    momentum,
    own_rows,
    perceptron,
    train,
)

pytestmark = pytest.mark.slow

WORDS, BLOCKS, MICRO_BATCH = 12, 8, 2


def init_fleet(degrees, pipeline=None, **configs):
    """Return the topology. A config is a dict, such as `pp_configs`."""
    dist.destroy_process_group()
    strategy = fleet.DistributedStrategy()
    degrees = {f"{kind}_degree": count for kind, count in {"dp": 1, **degrees}.items()}
    strategy.hybrid_configs = degrees
    for name, config in configs.items():
        for key, value in config.items():
            setattr(strategy.hybrid_configs[name], key, value)
    strategy.pipeline_configs = pipeline or {}
    fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    return fleet.get_hybrid_communicate_group()


def shard_of(whole, parameter):
    if not parameter.is_distributed:
        return whole
    topology = fleet.get_hybrid_communicate_group()
    parts = np.split(whole, topology.get_model_parallel_world_size(), parameter.split_axis)
    return parts[topology.get_model_parallel_rank()]


def fill(layer, seed):
    """Give each parameter a `key`, and its shard of values that depend on only that key."""
    for index, parameter in enumerate(layer.parameters()):
        parameter.key, shape = (seed, index), list(parameter.shape)
        if parameter.is_distributed:
            group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
            shape[parameter.split_axis] *= group.nranks
        whole = np.random.default_rng(parameter.key).normal(0, 0.4, shape)
        parameter.set_value(shard_of(whole.astype(parameter.numpy().dtype), parameter).copy())


def sole(x):
    """DualPipeV passes a tensor in a list."""
    return x[0] if isinstance(x, list) else x


# A layer's `split` is None, "tensor" or "sequence". The sequence is the first axis.
class Words(nn.Layer):
    def __init__(self, split):
        super().__init__()
        self.split = split
        self.table = (mp.VocabParallelEmbedding if split else nn.Embedding)(WORDS, WIDTH)
        fill(self, 100)

    @property
    def weight(self):
        return self.table.weight

    def forward(self, ids):
        return sp.ScatterOp.apply(self.table(ids)) if self.split == "sequence" else self.table(ids)


class Block(nn.Layer):
    def __init__(self, split, index):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        if split == "sequence":
            self.up = sp.ColumnSequenceParallelLinear(WIDTH, 16, None, True, gather_output=False)
            self.down = sp.RowSequenceParallelLinear(16, WIDTH, input_is_parallel=True)
            for parameter in self.norm.parameters():
                sp.mark_as_sequence_parallel_parameter(parameter)
        elif split:  # Every other block gathers its hidden values, and splits them again.
            is_whole = index % 2 == 1
            self.up = mp.ColumnParallelLinear(WIDTH, 16, has_bias=True, gather_output=is_whole)
            self.down = mp.RowParallelLinear(16, WIDTH, input_is_parallel=not is_whole)
        else:
            self.up, self.down = nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)
        fill(self, index)

    def forward(self, x):
        x = sole(x)
        return x + self.down(self.up(self.norm(x)).tanh())


class Head(nn.Layer):
    def __init__(self, split):
        super().__init__()
        self.split = split
        self.linear = nn.Linear(WIDTH, WORDS)
        if split:
            self.linear = mp.ColumnParallelLinear(WIDTH, WORDS, has_bias=True, gather_output=False)
        fill(self, 101)

    def forward(self, x):
        return self.linear(sp.GatherOp.apply(x) if self.split == "sequence" else x)


def tied_head(words, x):
    return x @ words.weight.T


def loss_for(split):
    if split:
        return lambda logits, labels: mp.ParallelCrossEntropy()(logits, labels).mean()
    return lambda x, y: nn.functional.cross_entropy(sole(x), y, reduction="none").mean()


def token_batches():
    """The inputs and labels are strided slices, and one label is ignored."""
    for tokens in np.random.default_rng(0).integers(0, WORDS, [STEPS, ROWS, 5]):
        tokens[0, -1] = -100
        yield paddle.to_tensor(tokens)


def train_serially(is_tied):
    words = Words(None)
    net = nn.Sequential(words, *(Block(None, index) for index in range(BLOCKS)))
    head = None if is_tied else Head(None)
    parameters = net.parameters() + ([] if is_tied else head.parameters())
    optimizer, losses = momentum(parameters), []
    for tokens in token_batches():
        hidden = net(tokens[:, :-1])
        loss = loss_for(None)(tied_head(words, hidden) if is_tied else head(hidden), tokens[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses, {parameter.key: parameter.numpy() for parameter in parameters}


def build(topology, split, is_tied, layer_options):
    layers = [mp.LayerDesc(Block, split, index) for index in range(BLOCKS)]
    layers = [mp.LayerDesc(Words, split), *layers, mp.LayerDesc(Head, split)]
    if is_tied:
        layers[0] = mp.SharedLayerDesc("words", Words, split=split)
        layers[-1] = mp.SharedLayerDesc("words", Words, tied_head, split=split)
    if topology.get_pipe_parallel_world_size() == 1:
        return nn.Sequential(*(layer.build_layer() for layer in layers))
    if "recompute_ctx" in layer_options:
        layer_options["recompute_ctx"]["mp_group"] = topology.get_model_parallel_group()
    return mp.PipelineLayer(
        layers, topology=topology.topology(), loss_fn=loss_for(split), **layer_options
    )


def train_hybrid(degrees, options):
    warnings.simplefilter("ignore")  # On a CPU, Paddle turns AMP off with a warning.
    warnings.filterwarnings("error", "training differs")
    dtype, is_tied = options.pop("dtype", "float32"), options.pop("tied", False)
    split = options.pop("split", "tensor" if "mp" in degrees else None)
    layer_options, micro_batch = options.pop("layer", {}), options.pop("micro_batch", MICRO_BATCH)
    replicas = degrees.get("dp", 1) * degrees.get("sharding", 1)
    steps = ROWS // replicas // micro_batch if "pp" in degrees else 1
    pipeline = {"accumulate_steps": steps, "micro_batch_size": micro_batch}
    pipeline["enable_partial_send_recv"] = split != "sequence"
    topology = init_fleet(degrees, pipeline, **options)
    replica = topology.get_data_parallel_rank() * degrees.get("sharding", 1)
    replica += topology.get_sharding_parallel_rank()

    with default_dtype(dtype):
        expected_losses, expected = train_serially(is_tied)
        net = build(topology, split, is_tied, layer_options)
    parameters = net.parameters()
    if split == "sequence":
        sp.register_sequence_parallel_allreduce_hooks(net, steps, False)
    model = fleet.distributed_model(net)
    optimizer = fleet.distributed_optimizer(momentum(parameters))
    scaler = fleet.distributed_scaler(paddle.amp.GradScaler())
    losses = []
    for tokens in token_batches():
        tokens = own_rows(tokens, replica, replicas)
        x, y = tokens[:, :-1], tokens[:, 1:]
        with paddle.amp.auto_cast():
            if "pp" in degrees:
                loss = model.train_batch([x, y], optimizer, scaler=scaler)
            else:
                loss = loss_for(split)(model(x), y)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                optimizer.clear_grad()
        losses.append(loss.item())
    paddle.device.synchronize()
    for parameter in parameters:
        assert_close(parameter, shard_of(expected[parameter.key], parameter))
    return losses, expected_losses


INTERLEAVED = {"num_virtual_pipeline_stages": 2, "seg_method": "layer:Block"}
UNBATCHED = {"use_batch_p2p_comm": False}
V2 = {"split_param": True}
RECOMPUTED = {"recompute_interval": 1, "recompute_ctx": {"offload": True, "partition": True}}
CASES = {
    "dp": ({"dp": 2}, {}),
    "mp": ({"mp": 2}, {}),
    "mp-float64": ({"mp": 2}, {"dtype": "float64"}),
    "mp-async": ({"mp": 2}, {"mp_configs": {"mp_async_allreduce": True, "sync_param": True}}),
    "sp": ({"mp": 2}, {"split": "sequence"}),
    "sp-async": ({"mp": 2}, {"split": "sequence", "mp_configs": {"sp_async_reduce_scatter": True}}),
    "pp": ({"pp": 2}, {}),
    "pp-float64": ({"pp": 2}, {"dtype": "float64"}),
    "pp-tied": ({"pp": 2}, {"tied": True}),
    "pp-unbatched": ({"pp": 2}, {"pp_configs": UNBATCHED | {"enable_timer": True}}),
    "pp-interleaved": ({"pp": 4}, {"layer": INTERLEAVED}),
    "pp-forward-first": ({"pp": 4}, {"layer": INTERLEAVED, "micro_batch": 4}),
    "pp-balanced": (
        {"pp": 4},
        {"layer": INTERLEAVED, "micro_batch": 4, "pp_configs": {"best_unbalanced_scheduler": True}},
    ),
    "pp-dualpipev": (
        {"pp": 2},
        {"layer": {"use_dualpipev": True}, "pp_configs": {"use_dualpipev": True}},
    ),
    "pp-overlapped": (
        {"pp": 4},
        {"layer": INTERLEAVED, "pp_configs": UNBATCHED | {"overlap_p2p_comm": True}},
    ),
    "sharding": ({"sharding": 2}, {}),
    "sharding-float64": ({"sharding": 2}, {"dtype": "float64"}),
    "sharding-fused": ({"sharding": 2}, {"sharding_configs": {"tensor_fusion": True}}),
    "sharding-v2": ({"sharding": 2}, {"sharding_configs": V2}),
    "sharding-v2-float64": ({"sharding": 2}, {"sharding_configs": V2, "dtype": "float64"}),
    "sharding-v2-overlapped": ({"sharding": 2}, {"sharding_configs": V2 | {"comm_overlap": True}}),
    "mp4": ({"mp": 4}, {}),
    "dp-mp": ({"dp": 2, "mp": 2}, {}),
    "dp-pp-overlapped": ({"dp": 2, "pp": 2}, {"pp_configs": {"dp_comm_overlap": True}}),
    "dp-sharding": ({"dp": 2, "sharding": 2}, {}),
    "mp-pp-recomputed": ({"mp": 2, "pp": 2}, {"layer": RECOMPUTED}),
    "sp-pp": ({"mp": 2, "pp": 2}, {"split": "sequence"}),
    "mp-sharding-v2": ({"mp": 2, "sharding": 2}, {"sharding_configs": V2}),
    "pp-sharding-v2-overlapped": (
        {"pp": 2, "sharding": 2},
        {"sharding_configs": V2, "pp_configs": {"sharding_comm_overlap": True}},
    ),
    "dp-mp-pp": ({"dp": 2, "mp": 2, "pp": 2}, {}),
    "mp-pp-interleaved": ({"mp": 2, "pp": 4}, {"layer": INTERLEAVED}),
}


def layouts():
    for name, (degrees, _) in CASES.items():
        size = int(np.prod(list(degrees.values())))
        if size == 2:
            yield name, "aa"
        if size > 2 or name in ("mp", "sp", "pp", "sharding-v2"):
            hosts = "a" * (size // 2) + "b" * (size // 2)
            yield pytest.param(name, hosts, marks=[pytest.mark.slow] if size > 4 else [])


@pytest.mark.parametrize(("name", "hosts"), list(layouts()))
def test_training_gives_the_serial_weights_and_losses(backend_ranks, name, hosts):
    losses, expected = zip(*backend_ranks(hosts, train_hybrid, *CASES[name]), strict=True)
    assert_close(np.mean(losses, 0), expected[0])


def train_segments():
    """Each rank has a segment of the sequence, and Paddle sums their gradients."""
    init_fleet({"sep": 2})
    serial, net = perceptron(), perceptron()
    train(serial, paddle.optimizer.SGD(0.2, serial.parameters()))
    optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.1, net.parameters()))
    train(fleet.distributed_model(net), optimizer, own_rows)
    assert_same_weights(net, serial)


def test_segment_parallelism(backend_ranks):
    backend_ranks("aa", train_segments)


def resume(degrees, folder, steps):
    """Run some steps of AdamW, from the checkpoint of the earlier ones if there are any."""
    topology = init_fleet(degrees)
    split = "tensor" if "mp" in degrees else None
    # Paddle tells the optimizer's states by their names, which must be those of a new process.
    paddle.utils.unique_name.switch()
    serial, net = Block(None, 0), Block(split, 0)
    plain, optimizer = (
        paddle.optimizer.AdamW(0.01, parameters=x.parameters()) for x in (serial, net)
    )
    model, optimizer = fleet.distributed_model(net), fleet.distributed_optimizer(optimizer)

    def step(model, optimizer, x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    def state():
        weights = net.sharded_state_dict()
        return weights | optimizer.sharded_state_dict(weights)

    inputs = [x for x, _ in batches()]
    if steps.start:
        step(model, optimizer, inputs[-1])  # which creates the optimizer's state
        dist.load_state_dict(state(), folder)
    for x in inputs[steps]:
        rank, size = topology.get_sharding_parallel_rank(), degrees.get("sharding", 1)
        step(model, optimizer, own_rows(x, rank, size))
    if not steps.start:
        dist.save_state_dict(state(), folder)
    for x in inputs[: steps.stop]:
        step(serial, plain, x)
    for own, whole in zip(net.parameters(), serial.parameters(), strict=True):
        assert_close(own, shard_of(whole.numpy(), own))


def test_training_resumes_at_other_degrees(backend_ranks, tmp_path):
    backend_ranks("aabb", resume, {"mp": 4}, str(tmp_path), slice(0, 1))
    backend_ranks("aabb", resume, {"mp": 2, "sharding": 2}, str(tmp_path), slice(1, 3))


def forget_to_sum_a_gradient():
    init_fleet({"mp": 2})
    net = perceptron()[0]  # Each rank applies this replicated layer to its own rows.
    optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.1, net.parameters()))
    net(own_rows(batches()[0][0])).square().mean().backward()
    with pytest.warns(RuntimeWarning, match=rf"now differ.*{net.weight.name} \[8, 24\]"):
        optimizer.step()


def test_copies_that_drift_apart_are_named(backend_ranks):
    backend_ranks("aa", forget_to_sum_a_gradient)


def drop_out():
    group = init_fleet({"mp": 2}).get_model_parallel_group()
    mp.model_parallel_random_seed(1)
    x = paddle.ones([64])
    x.stop_gradient = False

    def local_dropout(x):
        with mp.get_rng_state_tracker().rng_state():
            return nn.functional.dropout(x)

    y = recompute_hybrid({"mp_group": group}, local_dropout, x)
    y.sum().backward()
    assert_close(x.grad, y)  # so the recomputation drew the same mask
    return y.tolist(), nn.functional.dropout(x).tolist()


def test_the_tracker_gives_each_rank_its_own_mask_which_recompute_repeats(backend_ranks):
    (local, shared), (other_local, other_shared) = backend_ranks("aa", drop_out)
    assert local != other_local
    assert shared == other_shared


def feed_different_inputs():
    init_fleet({"mp": 2})
    data = paddle.arange(6).reshape([2, 3]) + 10 * dist.get_rank()
    model = fleet.distributed_model(nn.Identity())
    return model(data[:, 1:]).tolist(), int(data.min())


def test_tensor_parallel_ranks_get_the_first_ranks_input_and_keep_their_own_data(backend_ranks):
    first = [[1, 2], [4, 5]]
    assert backend_ranks("aa", feed_different_inputs) == [[first, 0], [first, 10]]


def use_narrow_layers(dtype):
    init_fleet({"mp": 2})
    serial, words = Words(None).to(dtype=dtype), Words("tensor").to(dtype=dtype)
    ids = paddle.to_tensor([[0, 7, 7, 11]])
    for layer in serial, words:
        layer(ids).astype("float32").square().sum().backward()
    assert_close(words(ids).astype("float32"), serial(ids).astype("float32"))
    whole = serial.weight.grad.astype("float32")
    assert_close(words.weight.grad.astype("float32"), own_rows(whole))

    logits, labels = serial.weight.detach().T.contiguous(), paddle.arange(WIDTH)
    loss = mp.ParallelCrossEntropy()(logits.chunk(2, 1)[dist.get_rank()], labels)
    expected = nn.functional.cross_entropy(logits.astype("float32"), labels, reduction="none")
    assert loss.dtype == logits.dtype
    np.testing.assert_allclose(loss.astype("float32").flatten(), expected.flatten(), rtol=2**-8)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_embedding_and_cross_entropy_in_16_bits(backend_ranks, dtype):
    backend_ranks("aa", use_narrow_layers, dtype)


def weigh_several_labels(is_summed):
    init_fleet({"mp": 2})
    whole = batches()[0][0]
    own = whole.chunk(2, 1)[dist.get_rank()].clone()
    whole.stop_gradient = own.stop_gradient = False
    labels = paddle.to_tensor(np.random.default_rng(0).integers(0, WIDTH, [ROWS, 3]))
    weights = paddle.to_tensor([[0.5, 0.3, 0.2]] * ROWS)
    expected = -weights * nn.functional.log_softmax(whole).take_along_axis(labels, 1)
    expected = expected.sum(1, keepdim=True) if is_summed else expected
    loss = ParallelMultiLabelCrossEntropy(sum_multi_label_loss=is_summed)(own, labels, weights)
    assert_close(loss, expected)
    for each in loss, expected:
        each.square().mean().backward()
    assert_close(own.grad, whole.grad.chunk(2, 1)[dist.get_rank()])


@pytest.mark.parametrize("is_summed", [True, False])
def test_cross_entropy_with_several_labels(backend_ranks, is_summed):
    backend_ranks("aa", weigh_several_labels, is_summed)


def sample_classes():
    labels = paddle.to_tensor([5, 1, 5])
    with pytest.raises(NotImplementedError, match="group=False"):
        nn.functional.class_center_sample(labels, 6, 2)
    return [each.tolist() for each in nn.functional.class_center_sample(labels, 6, 2, False)]


def test_sampling_sharded_classes_is_refused(backend_ranks):
    assert backend_ranks("aa", sample_classes) == [[[1, 0, 1], [1, 5]]] * 2


def use_utilities():
    init_fleet({"dp": 2})
    own = [dist.get_rank() + 1, 5]
    fleet.barrier_worker()
    totals = [fleet.util.all_reduce(own, mode).tolist() for mode in ("sum", "max")]
    return *totals, fleet.util.all_gather(own[0]), fleet.metrics.sum(np.array(own)).tolist()


def test_fleets_utilities_and_metrics_span_the_ranks(backend_ranks):
    assert backend_ranks("aa", use_utilities) == [[[3, 10], [2, 5], [1, 2], [3, 10]]] * 2


def train_fully_sharded():
    init_fleet({"sharding": 2})
    serial, net = perceptron(), perceptron()
    train(serial, momentum(serial.parameters()))
    model = fully_shard(net)
    mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
    # This wrapper is the one place in which Paddle shards the optimizer to match.
    optimizer = mix_precision_utils.MixPrecisionOptimizer(momentum(model.parameters()))
    train(model, optimizer, own_rows)
    assert_close(model(batches()[0][0]), serial(batches()[0][0]))


def test_fully_shard(new_backend_ranks):
    new_backend_ranks("aa", train_fully_sharded)


def look_up_a_missing_word():
    init_fleet({"mp": 2})
    with pytest.raises(ValueError, match="id 12 is outside the embedding"):
        Words("tensor")(paddle.to_tensor([WORDS]))


def test_an_id_outside_the_vocabulary_raises_as_it_does_serially(backend_ranks):
    backend_ranks("aa", look_up_a_missing_word)
