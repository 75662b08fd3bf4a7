import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.examples.fused_gemv import GATED, NORM
from support.kernels import DEVICE, faults, fenced, inputs_of, kernel

from floorline import ops
from floorline.hardware.datasheet import require_gpu
from floorline.hardware.device import A100, H100, from_datasheet
from floorline.kernels.fused_gemv import plan, reference
from floorline.kernels.runtime.plan_choice import device_info
from floorline.kernels.runtime.planned_call import record_calls

ON_HOPPER = device_info(DEVICE).sm == (9, 0)
OPS = {NORM: ops.rmsnorm_gemv, GATED: ops.swiglu_gemv}
BOTH = pytest.mark.parametrize("running", [lambda: ops.use("reference"), kernel], ids=["reference", "kernel"])
TOKENS = pytest.mark.parametrize("tokens", [1, 5])
SMALL = {"N": 80, "K": 272}  # the shared examples', so that a GPU compiles nothing more


def in_fp64(inputs, eps=1e-5):
    a = {name: tensor.double() for name, tensor in inputs.items()}
    if "g" in a:
        return F.linear(F.rms_norm(a["x"], a["g"].shape, a["g"], eps), a["W"])
    return F.silu(F.linear(a["xh"], a["Wg"])) * F.linear(a["xh"], a["Wu"])


def halves(*rows):
    return torch.tensor(rows, dtype=torch.float16, device=DEVICE)


@BOTH
def test_a_token_worked_by_hand(running):
    x, weights = halves([3, 4, 0, 0]), halves([1, 1, 9, 9], [2, -1, 0, 0])
    with running():
        normed = ops.rmsnorm_gemv(x, halves(5, 10, 1, 1), weights, 18.75)  # the mean square is 6.25
        gated = ops.swiglu_gemv(x, weights, weights.flip(0))
    assert normed.tolist() == [[11, -2]]
    assert gated[0].tolist() == pytest.approx([14 / (1 + math.exp(-7)), 14 / (1 + math.exp(-2))], rel=1e-3)


SHAPES = [(1, 7, 1), (1, 37, 2048), (1, 9, 5120), (1, 5, 1001), (2, 1, 3), (8, 130, 528), (13, 48, 301), (70, 65, 64)]


@pytest.mark.parametrize("definition", OPS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_gpu_s_plans_at_ragged_shapes(definition, shape):
    (m, n, k), pick = shape, random.Random(f"{definition}{shape}").choice
    dtype = pick([torch.float16, torch.bfloat16])
    inputs = {
        name: fenced(tensor.to(pick([dtype, torch.float32]) if name == "g" else dtype))[0]
        for name, tensor in inputs_of(definition, M=m, N=n, K=k).items()
    }
    out, intact = fenced(torch.zeros(m, n, dtype=dtype, device=DEVICE))
    call = functools.partial(OPS[definition], **inputs, out=out)
    with kernel(pick(plan.candidates(record_calls(call, dry=True)[0].problem, H100 if ON_HOPPER else A100))):
        call()
    assert intact()
    assert not faults(definition, out, in_fp64(inputs))


@BOTH
@TOKENS
@pytest.mark.parametrize(("x_scale", "g_scale"), [(1e4, 100), (1e-4, 1e-3)], ids=["overflows", "underflows"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, for padding rows with no eps
def test_x_times_g_need_not_fit_in_fp16(running, tokens, x_scale, g_scale):
    inputs = inputs_of(NORM, M=tokens, **SMALL)
    inputs |= {"x": inputs["x"] * x_scale, "g": inputs["g"] * g_scale}
    with running():
        assert not faults(NORM, ops.rmsnorm_gemv(**inputs, eps=0.0), in_fp64(inputs, eps=0.0))
    naive = (inputs["x"] * inputs["g"]).float() @ inputs["W"].float().T
    assert faults(NORM, naive * inputs["x"].float().square().mean(1, True).rsqrt(), in_fp64(inputs, eps=0.0))


@BOTH
@TOKENS
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_a_gate_past_fp16_s_range_is_not_rounded(running, tokens):
    xh, ones = (torch.ones(rows, SMALL["K"], dtype=torch.float16, device=DEVICE) for rows in (tokens, SMALL["N"]))
    gate, up = ones * 512, ones * 2**-12
    gate[1::2] *= -1
    with running():
        assert ops.swiglu_gemv(xh, gate, up).tolist() == [[272 * 272 / 8, 0] * 40] * tokens


@pytest.mark.parametrize("definition", OPS)
def test_a_token_of_zeros_gives_zeros_and_one_of_nan_spoils_no_other(definition):
    inputs = inputs_of(definition, M=5, **SMALL)
    x = next(iter(inputs.values()))
    x[0], x[1] = 0, math.nan
    with kernel():
        got = OPS[definition](**inputs)
    assert not got[0].any() and got[1].isnan().all()
    assert not faults(definition, got[2:], in_fp64(inputs)[2:])


@TOKENS
def test_gate_and_up_may_be_the_alternate_rows_of_one_weight(tokens):
    inputs = inputs_of(GATED, M=tokens, **SMALL)
    packed = torch.stack([inputs["Wg"], inputs["Wu"]], 1)
    with kernel():
        assert not faults(GATED, ops.swiglu_gemv(inputs["xh"], *packed.unbind(1)), in_fp64(inputs))


def test_the_check_rejects_plausible_wrong_kernels():
    a, b = (inputs_of(definition, M=2, N=64, K=4096) for definition in OPS)
    normalised_after_the_gain = reference.rmsnorm_gemv(x=a["x"] * a["g"], g=torch.ones_like(a["g"]), W=a["W"])
    assert faults(NORM, normalised_after_the_gain, in_fp64(a))
    assert faults(GATED, reference.swiglu_gemv(xh=b["xh"], Wg=b["Wu"], Wu=b["Wg"]), in_fp64(b))
    assert faults(GATED, in_fp64({name: tensor[:, :-1] for name, tensor in b.items()}), in_fp64(b))


@BOTH
@pytest.mark.parametrize("definition", OPS)
def test_no_output_features(running, definition):
    with running():
        assert OPS[definition](**inputs_of(definition, M=3, N=0, K=16)).shape == (3, 0)


@pytest.mark.parametrize(
    ("op", "shapes", "options", "message"),
    [
        (ops.rmsnorm_gemv, [(1, 0), (0,), (4, 0)], {}, "x: K must be from 1"),
        (ops.rmsnorm_gemv, [(1, 8), (4,), (4, 8)], {}, r"g: shape must be \[8\]"),
        (ops.rmsnorm_gemv, [(1, 8), (8,), (8, 4)], {}, r"W: shape must be \[N, 8\]"),
        (ops.rmsnorm_gemv, [(8,), (8,), (4, 8)], {}, r"x: shape must be \[M, K\]"),
        (ops.rmsnorm_gemv, [(1, 8), (8,), (4, 8)], {"eps": -1.0}, "eps: must not be negative"),
        (ops.swiglu_gemv, [(1, 8), (4, 8), (5, 8)], {}, r"Wu: shape must be \[4, 8\]"),
        (ops.swiglu_gemv, [(2**16, 8), (2**15, 8), (2**15, 8)], {}, "xh: the result may have"),
    ],
)
def test_bad_arguments_are_named(op, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        op(*(torch.empty(shape, dtype=torch.float16, device=DEVICE) for shape in shapes), **options)


def test_a_gpu_with_little_shared_memory_gets_fewer_stages():
    problem = plan.Problem(32, 14336, 4096, gated=True, aligned=True)
    chosen = plan.default(problem, device := from_datasheet(require_gpu("L4")))
    assert chosen.stages * 2 * chosen.depth * (2 * chosen.features + chosen.tokens) < device.shared_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("definition", OPS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [1, 8, 16, 100])
def test_at_full_size(definition, dtype, tokens):
    inputs = {name: tensor.to(dtype) for name, tensor in inputs_of(definition, M=tokens).items()}
    assert not faults(definition, OPS[definition](**inputs), in_fp64(inputs))


@pytest.mark.gpu
@TOKENS
def test_weights_past_2_to_the_31_elements_apart(tokens):
    inputs = inputs_of(NORM, M=tokens, **SMALL)
    spread = inputs["W"].new_empty(SMALL["N"], 2**25)[:, : SMALL["K"]].copy_(inputs["W"])
    assert not faults(NORM, ops.rmsnorm_gemv(inputs["x"], inputs["g"], spread), in_fp64(inputs))


def test_one_token_with_a_whole_tile_of_weights():
    x, weights = torch.ones(1, 1024, dtype=torch.float16, device=DEVICE), torch.eye(1024, device=DEVICE).half()
    with kernel():
        assert torch.equal(ops.rmsnorm_gemv(x, x[0], weights, 0.0), x)
        torch.testing.assert_close(ops.swiglu_gemv(x, weights, weights), torch.nn.functional.silu(x))


@BOTH
@TOKENS
def test_separate_matrices_with_biases_and_a_gain_of_one_plus_the_weight(running, tokens):
    inputs = {name: tensor.bfloat16() for name, tensor in inputs_of(NORM, M=tokens, **SMALL).items()}
    x, g, sizes = inputs["x"], inputs["g"], [37, 0, 32, 11]
    bias = torch.linspace(-2, 2, SMALL["N"], device=DEVICE).bfloat16()
    bias[37:69] = 0
    matrices = [fenced(part)[0] if len(part) else part for part in inputs["W"].split(sizes)]
    biases = [fenced(part)[0] if part.any() else None for part in bias.split(sizes)]
    with running():
        got = ops.rmsnorm_gemv(x, g, matrices, bias=biases, weight_offset=1.0)
    assert not faults(NORM, got, in_fp64(inputs | {"g": g.double() + 1}) + bias)


@BOTH
@TOKENS
def test_swiglu_of_normalised_tokens(running, tokens):
    inputs, g = inputs_of(GATED, M=tokens, **SMALL), inputs_of(NORM, M=1, **SMALL)["g"]
    normalised = F.rms_norm(inputs["xh"].double(), g.shape, g.double() + 1, 0.5)
    with running():
        got = ops.swiglu_gemv(**inputs, g=g, eps=0.5, weight_offset=1.0)
    assert not faults(GATED, got, in_fp64(inputs | {"xh": normalised}))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ops.rmsnorm_gemv(x, x[0], [w] * 5), "W: must be 1 to 4 matrices, got 5"),
        (lambda x, w: ops.rmsnorm_gemv(x, x[0], [w, w], bias=w[0]), "bias: must have an entry for each of W's 2"),
        (lambda x, w: ops.rmsnorm_gemv(x, x[0], [w, w[:, :4]]), r"W1: shape must be \[N, 8\]"),
        (lambda x, w: ops.rmsnorm_gemv(x, x[0], [w, w], bias=[None, w[0]]), r"bias1: shape must be \[4\]"),
        (lambda x, w: ops.swiglu_gemv(x, w, w, weight_offset=1.0), "g: is None"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*(torch.ones(rows, 8, dtype=torch.float16, device=DEVICE) for rows in (1, 4)))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_layer_with_constant_weights_gives_the_bits_of_one_kernel_at_a_time(tokens):
    x, gate, up = (tensor.bfloat16() for tensor in inputs_of(GATED, M=tokens, N=4096).values())
    g, graph = x[0].abs(), torch.cuda.CUDAGraph()

    def layer(after_each):
        hidden = x.clone()
        for _ in range(3):
            inner = after_each(ops.swiglu_gemv(hidden, gate, up, g=g, constant_weights=True))
            inner = after_each(ops.rmsnorm_gemv(inner, g, gate.chunk(2), constant_weights=True))
            after_each(ops.gemm(ops.rmsnorm(inner, g), up, residual=hidden, out=hidden, constant_weights=True))
        return hidden

    wanted = layer(lambda result: torch.cuda.synchronize() or result)
    with torch.cuda.graph(graph):
        got = layer(lambda result: result)
    graph.replay()
    assert torch.equal(got, wanted)
