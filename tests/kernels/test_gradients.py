"""A forward call works whatever requires a gradient, and no backward pass gets through an op unnoticed."""

import io

import pytest
import torch
from support.kernels import DEVICE, generator, kernel
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from floorline import ops


def normal(*shape, seed=0):
    return torch.randn(shape, generator=generator(seed), device=DEVICE).bfloat16()


def forward_only(op="gemm"):
    return pytest.raises(RuntimeError, match=f"floorline's {op} is forward only")


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(normal(16, 16, seed=1))

    def forward(self, x):
        return x + ops.gemm(x, self.weight)


def counted(layer):
    def call(x):
        with FlopCounterMode(display=False):
            return layer.forward(x)

    return call


def reloaded(layer):
    torch.export.save(torch.export.export(layer, (normal(4, 16),)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize(
    "prepare",
    [
        pytest.param(lambda layer: layer, id="eager"),
        pytest.param(counted, id="dispatch-mode"),
        pytest.param(reloaded, id="exported"),
        pytest.param(lambda layer: torch.jit.trace(layer, normal(4, 16)), id="traced"),
        pytest.param(lambda layer: torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"), id="aot"),
        pytest.param(lambda layer: torch.compile(layer, fullgraph=True), id="inductor", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_a_residual_does_not_hide_the_op(prepare):
    layer, x = Residual(), normal(4, 16, seed=2).requires_grad_()
    with torch.no_grad():
        wanted = layer(x)
    prepared = prepare(layer)
    for backward in (torch.Tensor.backward, lambda loss: torch.autograd.grad(loss, x)):
        y = prepared(x)
        assert torch.equal(y, wanted)
        with forward_only():
            backward(y.sum())
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = prepared(x)
        assert torch.equal(y, wanted)
        assert not y.requires_grad


def test_what_follows_a_detached_or_frozen_op_is_trained():
    x, frozen, head = normal(4, 16), normal(16, 16), normal(16).requires_grad_()
    for features in (ops.gemm(x, frozen), ops.gemm(x, frozen.clone().requires_grad_()).detach()):
        torch.testing.assert_close(torch.autograd.grad((features * head).sum(), head)[0], features.sum(0))


def test_freezing_a_weight_is_noticed_at_the_next_call():
    x, weight = normal(4, 16), normal(16, 16)
    assert [ops.gemm(x, weight.requires_grad_(each)).requires_grad for each in (False, True, False)] == [0, 1, 0]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_write_is_met_through_the_buffer(compiled):
    def fill(x, weight, buffer):
        ops.gemm(x, weight, out=buffer[:, 16:])

    buffer, weight = torch.zeros_like(normal(4, 32)), normal(16, 16).requires_grad_()
    (torch.compile(fill, fullgraph=True, backend="aot_eager") if compiled else fill)(normal(4, 16), weight, buffer)
    assert torch.equal(buffer[:, 16:], ops.gemm(normal(4, 16), weight))
    with forward_only():
        buffer.sum().backward()


def test_an_overwritten_tensor_loses_its_old_derivative():
    out = normal(4, 16).requires_grad_() * 2
    assert ops.gemm(normal(4, 16), normal(16, 16), out=out) is out
    with forward_only():
        out.sum().backward()


@pytest.mark.parametrize("views", [False, True])
def test_writes_in_place_lead_to_every_source(views):
    leaves = [normal(2, 4, 16, seed=seed).requires_grad_() for seed in range(2)]
    gains = [normal(16, seed=seed).requires_grad_() for seed in range(4)]
    buffers = [2 * leaf for leaf in leaves]
    x, residual = (buffer[1] if views else buffer for buffer in buffers)
    for gain in (gains[0], gains[1], 2 * gains[2], 2 * gains[3]):
        for _ in range(3):
            version = x._version
            results = ops.rmsnorm(x, gain, residual=residual, return_residual=True, out=(x, residual))
            assert [*map(id, results)] == [id(x), id(residual)]
            assert x._version > version
    for result in (x, residual, *buffers):
        for source in (*leaves, *gains):
            with forward_only("rmsnorm"):
                torch.autograd.grad(result.sum() + source.sum(), source, retain_graph=True)


def test_refilling_a_buffer_from_the_same_sources_adds_no_node():
    x, weight, out, nodes = 2 * normal(4, 16).requires_grad_(), normal(16, 16).requires_grad_(), normal(4, 16), []
    for _ in range(4):
        nodes.append(ops.gemm(x, weight, out=out).grad_fn)
    assert nodes[1] is nodes[2] is nodes[3]
    other = normal(4, 16).requires_grad_()
    out.copy_(other)  # a node of the same kind, but not the op's
    with forward_only():
        torch.autograd.grad(ops.gemm(x, weight, out=out).sum() + weight.sum(), weight)


def test_outputs_that_were_refilled_apart_are_joined():
    (x, residual), gain = (2 * normal(4, 16).requires_grad_() for _ in range(2)), normal(16).requires_grad_()
    residual += (leaf := normal(4, 16).requires_grad_())
    for each in (x, residual) * 3:
        ops.rmsnorm(each, gain, out=each)
    ops.rmsnorm(x, gain, residual=residual, return_residual=True, out=(x, residual))
    with forward_only("rmsnorm"):
        torch.autograd.grad(x.sum() + leaf.sum(), leaf)


def test_a_saved_tensor_that_is_overwritten_is_noticed():
    x, weight = normal(4, 16), normal(16).requires_grad_()
    loss = (x * weight).sum()
    with kernel():
        ops.rmsnorm(x, normal(16), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_split_views_are_still_written_in_place():
    def block(weight, gain):
        q, k, v = ops.gemm(normal(4, 16), weight).split(16, 1)
        assert ops.rmsnorm(q, gain, out=q) is q
        k = ops.rmsnorm(k, gain, out=k)
        return ops.gemm(ops.gemm(2 * q, 2 * k), ops.gemm(v, v))

    weights = normal(48, 16), normal(16)
    y = block(*map(torch.nn.Parameter, weights))
    assert torch.equal(y, block(*weights))
    with forward_only():
        y.sum().backward()


def _made_under(mode, make):
    with mode():
        return make()


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: torch.nn.Parameter(normal(4, 16)), id="parameter"),
        pytest.param(lambda: torch.nn.Parameter(normal(8, 16))[4:], id="view-of-parameter"),
        pytest.param(lambda: normal(8, 16)[4:].requires_grad_(), id="leaf-view"),
        pytest.param(lambda: normal(2, 4, 16).unbind()[1], id="unbound"),
        pytest.param(lambda: (2 * normal(2, 4, 16).requires_grad_()).unbind()[1], id="unbound-activation"),
        pytest.param(lambda: normal(4, 16).view(torch.uint8).view(torch.bfloat16), id="arena"),
        pytest.param(lambda: _made_under(torch.no_grad, lambda: normal(8, 16)[4:]), id="no-grad-view"),
        pytest.param(lambda: _made_under(torch.inference_mode, lambda: normal(4, 16)), id="inference-tensor"),
    ],
)
def test_any_tensor_can_be_written(make):
    x, weight, out = normal(4, 16), normal(16, 16).requires_grad_(), make()
    result = ops.gemm(x, weight, out=out)
    assert result.data_ptr() == out.data_ptr()
    assert torch.equal(out, ops.gemm(x, weight))
    with forward_only():
        torch.autograd.grad(result, weight, torch.ones_like(x))


def test_keys_in_a_cache_are_not_forgotten():
    cache, k = ops.Int8KVCache(1, 64, 1, 16, device=DEVICE), normal(1, 3, 1, 16).requires_grad_()
    cache.append(k, k)
    with forward_only("gqa_decode"):
        (cache.attend(normal(1, 1, 16)).sum() + k.sum()).backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_tangent_is_refused():
    x, weight = normal(4, 16), normal(16, 16)
    with forward_ad.dual_level():
        ops.gemm(x, weight)
        with pytest.raises(NotImplementedError, match="cannot take a dual tensor"):
            ops.gemm(forward_ad.make_dual(x, x), weight)


@pytest.mark.gpu
def test_recording_a_write_moves_no_data():
    x, weight, pool = normal(4, 16), normal(16, 16).requires_grad_(), normal(64, 16)
    ops.gemm(x, weight, out=pool[:4])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ops.gemm(x, weight, out=pool[:4])
        torch.cuda.synchronize()
    assert sum(event.device_type.name == "CUDA" for event in profile.events()) == 1


@pytest.mark.gpu
def test_parameters_replay_in_a_graph():
    layer, x, graph = Residual(), normal(4, 16), torch.cuda.CUDAGraph()
    ops.warmup(layer, x)
    with torch.cuda.graph(graph):
        y = layer(x)
    x.copy_(normal(4, 16, seed=3))
    graph.replay()
    assert torch.equal(y, layer(x))
