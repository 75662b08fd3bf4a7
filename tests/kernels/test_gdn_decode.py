import math
import random

import pytest
import torch
from support.examples.gdn_decode import GDN
from support.golden import golden_case
from support.kernels import DEVICE, faults, fenced, generator, inputs_of, kernel
from support.paths import shared

from floorline import ops
from floorline.definitions.match import match_kernel
from floorline.hardware.device import H100
from floorline.kernels.gdn_decode import plan, reference
from floorline.measure.compare import same_bits
from floorline.trace.models import Definition

NAMES = ("q", "k", "v", "state", "A_log", "a", "dt_bias", "b")
BOTH = pytest.mark.parametrize("running", [lambda: ops.use("reference"), kernel], ids=["reference", "kernel"])


def small(batch=3, tokens=1, **more):
    sizes = {"num_q_heads": 1, "num_k_heads": 1, "num_v_heads": 2, "head_size": 32}
    return inputs_of(GDN, batch_size=batch, seq_len=tokens, **sizes) | more


@BOTH
@pytest.mark.parametrize("case", ["c0", "c1", "c2"])
def test_golden_vectors(running, case):
    tensors, scalars = golden_case("gdn_decode", case)
    with running():
        output, new_state = ops.gdn_decode(*map(tensors.get, NAMES), scalars["scale"])
    kept = new_state.flatten(0, 2)[tensors["new_state.rows"].long()]
    assert not faults(GDN, (output, kept), (tensors["output"], tensors["new_state.values"]))


@BOTH
def test_a_step_worked_by_hand(running):
    """decay = exp(-softplus(0)) = 1/2 and beta = 1/2, so S = [[1, 2], [3, 4]] -> [[1.5, 2], [4.5, 4]] after halving."""

    def tensor(values, *shape):
        return torch.tensor(values, dtype=torch.float32, device=DEVICE).view(shape)

    q, k, v = tensor([1, 1], 1, 1, 1, 2), tensor([1, 0], 1, 1, 1, 2), tensor([2, 6], 1, 1, 1, 2)
    head, gate = tensor([0], 1), tensor([0], 1, 1, 1)
    with running():
        output, state = ops.gdn_decode(q, k, v, tensor([2, 4, 6, 8], 1, 1, 2, 2), head, gate, head, gate, scale=2.0)
    assert state.flatten().tolist() == pytest.approx([1.5, 2, 4.5, 4])
    assert output.flatten().tolist() == pytest.approx([7, 17])


@pytest.mark.parametrize("seed", range(8))
def test_any_head_counts_sizes_and_dtypes(seed):
    pick, rng = random.Random(seed).choice, generator(seed)
    batch, heads, group, key_size, value_size = (
        pick([1, 3]),
        pick([1, 3]),
        pick([1, 2, 3]),
        pick([1, 5, 64, 200]),
        pick([1, 7, 96]),
    )

    def normal(*shape, dtype=None):
        return torch.randn(shape, generator=rng, device=DEVICE).to(
            dtype or pick([torch.bfloat16, torch.float16, torch.float32])
        )

    q = normal(batch, 1, heads, key_size)
    inputs = {
        "q": q,
        "k": normal(batch, 1, heads, key_size, dtype=q.dtype) * key_size**-0.5,
        "v": normal(batch, 1, heads * group, value_size, dtype=q.dtype),
        "state": normal(batch, heads * group, value_size, key_size, dtype=torch.float32),
        **{name: normal(heads * group) for name in ("A_log", "dt_bias")},
        **{name: normal(batch, 1, heads * group) for name in ("a", "b")},
    }
    chosen = pick(plan.candidates(plan.Problem(batch, heads * group, value_size, key_size), H100))
    with kernel(chosen):
        got = ops.gdn_decode(**inputs)
    for actual, wanted in zip(got, reference.gdn_decode(**inputs), strict=True):
        torch.testing.assert_close(actual.float(), wanted, rtol=2**-8 if actual.itemsize == 2 else 1e-5, atol=1e-5)


@BOTH
@pytest.mark.parametrize("tokens", [2, 8])
def test_several_tokens_of_one_projection_are_single_steps_on_normalised_ones(running, tokens):
    inputs = small(2, tokens)
    lengths = torch.logspace(-4, 2, tokens, device=DEVICE)[:, None, None]  # the shortest feel the epsilon
    projection = torch.cat([inputs["q"] * lengths, inputs["k"] * lengths.flip(0), inputs["v"]], 2).bfloat16()
    inputs |= dict(zip("qkv", projection.split([1, 1, 2], 2), strict=True))
    steps, intact = fenced(inputs["state"].new_zeros(2, tokens, 2, 32, 32))
    with running():
        output, new_state = ops.gdn_decode(**inputs, qk_l2norm=True, step_states=steps)
    unit = {name: inputs[name].float() / (inputs[name].float().square().sum(-1, True) + 1e-6).sqrt() for name in "qk"}
    state = inputs["state"]
    for t in range(tokens):
        token = {name: (inputs | unit)[name][:, t : t + 1] for name in "qkvab"}
        wanted, state = reference.gdn_decode(**inputs | token | {"state": state})
        assert not faults(GDN, (output[:, t : t + 1], steps[:, t]), (wanted, state))
    assert same_bits(new_state, steps[:, -1]) and intact()


@BOTH
def test_verifying_drafts_leaves_the_pool_and_fills_only_the_named_slots(running):
    inputs, pool, indices = small(3, 4), small(4)["state"], torch.tensor([2, -1, 0], device=DEVICE)
    before, steps = pool.clone(), pool.new_full((4, 4, 2, 32, 32), math.nan)
    with running():
        output, returned = ops.gdn_decode(
            **inputs | {"state": pool}, state_indices=indices, step_states=steps, update_state=False
        )
    wanted = reference.gdn_decode(**inputs | {"state": before[[2, 0, 0]]})
    assert returned is pool and same_bits(pool, before)
    assert not faults(GDN, (output[::2], steps[[2, 0], -1]), tuple(each[::2] for each in wanted))
    assert steps[1::2].isnan().all() and steps[::2].isfinite().all() and not output[1].any()


@pytest.mark.parametrize("heads", ["qk4_v8", "qk8_v16", "qk16_v32"])
def test_the_public_mtp_definitions_are_served(heads):
    text = shared(f"trace-public/definitions/gdn/gdn_mtp_{heads}_d128_k_last.json").read_text()
    assert match_kernel(Definition.model_validate_json(text), {}).signature_name == "gdn_mtp"


@pytest.mark.gpu
def test_steps_that_follow_one_another_in_a_graph_see_each_others_states():
    """Each starts while the one before still runs."""
    inputs, graph = inputs_of(GDN, batch_size=2), torch.cuda.CUDAGraph()
    wanted = inputs["state"]
    for _ in range(20):
        _, wanted = reference.gdn_decode(**inputs | {"state": wanted})
    ops.warmup(ops.gdn_decode, **inputs, inplace=True)
    with torch.cuda.graph(graph):
        for _ in range(20):
            ops.gdn_decode(**inputs, inplace=True)
    graph.replay()
    torch.testing.assert_close(inputs["state"], wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
def test_every_plan_on_the_published_shape():
    inputs = inputs_of(GDN, batch_size=5)
    for each in plan.candidates(plan.Problem(5, 8, 128, 128), H100):
        with kernel(each):
            assert not faults(GDN, ops.gdn_decode(**inputs), reference.gdn_decode(**inputs)), each


@pytest.mark.parametrize(("log_rate", "step"), [(0, -200), (6, -12), (6, -7), (-3, 19.5), (-3, 25), (3, 1e4), (80, 3)])
def test_gates_from_no_decay_to_total(log_rate, step):
    """A fast rate times a tiny softplus shows any absolute error in the softplus."""
    inputs = small()
    inputs["A_log"].fill_(log_rate)
    inputs["dt_bias"].fill_(step)
    inputs["a"].zero_()
    inputs["b"].fill_(-math.inf)
    with kernel():
        _, state = ops.gdn_decode(**inputs)
    softplus = step if step > 700 else math.log1p(math.exp(step))
    torch.testing.assert_close(state, math.exp(-math.exp(log_rate) * softplus) * inputs["state"], rtol=3e-6, atol=0)


@BOTH
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_pool_changes_only_in_the_named_slots(running, dtype):
    inputs, pool = small(6), small(4)["state"]
    pool[[1, 2]] = math.nan
    before = pool.clone()
    wild = torch.iinfo(dtype)
    indices = torch.tensor([3, -1, 0, 4, wild.max, wild.min], dtype=dtype, device=DEVICE)
    inputs["v"][1] = math.nan  # a padding row holds anything
    with running():
        output, returned = ops.gdn_decode(**inputs | {"state": pool}, state_indices=indices, inplace=True)
    wanted = reference.gdn_decode(**inputs | {"state": before[[3, 0, 0, 0, 0, 0]]})
    assert returned is pool
    assert not faults(GDN, (output[[0, 2]], pool[[3, 0]]), tuple(each[[0, 2]] for each in wanted))
    assert same_bits(pool[[1, 2]], before[[1, 2]])
    assert not output[[1, 3, 4, 5]].any()


@BOTH
def test_padding_rows_get_zeros_whatever_their_buffers_held(running):
    inputs, indices = small(), torch.tensor([-1, 1, 3], device=DEVICE)
    for name in "qkvab":
        inputs[name][::2] = math.nan
    out = tuple(torch.full_like(inputs[name], math.nan) for name in ("v", "state"))
    with running():
        ops.gdn_decode(**inputs, state_indices=indices, out=out)
    assert all(not each[::2].any() and each[1].isfinite().all() for each in out)


@BOTH
def test_fp16_inputs_take_a_state_beyond_their_range(running):
    inputs = small()
    inputs |= {name: inputs[name].half() for name in "qkv"}
    inputs["state"][0, 1, 2, 3] = 70000.0
    with running():
        got = ops.gdn_decode(**inputs)
    assert got[0].isfinite().all() and not faults(GDN, got, reference.gdn_decode(**inputs))


@BOTH
def test_no_state_and_no_scale_mean_zeros_and_the_default(running):
    inputs = small()
    with running():
        explicit = ops.gdn_decode(**inputs | {"state": torch.zeros_like(inputs["state"]), "scale": 32**-0.5})
        for scale in (None, 0):
            assert not faults(GDN, ops.gdn_decode(**inputs | {"state": None, "scale": scale}), explicit)


@pytest.mark.gpu
def test_a_pool_past_2_to_the_31_elements():
    inputs = inputs_of(GDN, batch_size=2)
    pool, indices = torch.empty(16400, 8, 128, 128, device=DEVICE), torch.tensor([16399, 1], device=DEVICE)
    pool[indices] = inputs["state"]
    output, _ = ops.gdn_decode(**inputs | {"state": pool}, state_indices=indices.int(), inplace=True)
    assert not faults(GDN, (output, pool[indices]), reference.gdn_decode(**inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": None, "inplace": True}, "state: is None"),
        ({"scale": "1"}, "scale: must be a Python number"),
        ({"scale": math.nan}, "scale: must be finite"),
        ({"out": (None, None, None)}, "out: this op has 2 outputs"),
        ({"update_state": False, "inplace": True}, "update_state: False returns `state` unchanged"),
        ({"step_states": torch.empty(3, 2, 2, 32, 32, device=DEVICE)}, r"step_states: shape must be \[3, 1, 2, "),
        ({"q": torch.empty(3, 9, 1, 32, device=DEVICE)}, "q: a sequence needs 1 to 8 tokens, got 9"),
        ({"out": (None, torch.empty(1)), "inplace": True}, r"out\[1\]: with inplace=True"),
    ],
)
def test_bad_options(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.gdn_decode(**small() | change)


def test_the_output_may_not_overwrite_v():
    inputs = small()
    with pytest.raises(ValueError, match=r"out\[0\]: shares memory with v"):
        ops.gdn_decode(**inputs, out=inputs["v"])


def test_a_gathered_state_may_not_overwrite_its_pool():
    inputs, indices = small(), torch.tensor([2, 0, 1], device=DEVICE)
    with pytest.raises(ValueError, match=r"out\[1\]: shares memory with state"):
        ops.gdn_decode(**inputs, state_indices=indices, out=(None, inputs["state"]))


def test_the_check_rejects_plausible_wrong_kernels():
    inputs = inputs_of(GDN, batch_size=2)
    right = reference.gdn_decode(**inputs)
    mistakes = {
        "state transposed": {"state": inputs["state"].mT},
        "state through bf16": {"state": inputs["state"].bfloat16().float()},
        "heads tiled, not interleaved": {name: inputs[name].repeat(1, 1, 2, 1) for name in "qk"},
        "no bias": {"dt_bias": torch.zeros_like(inputs["dt_bias"])},
        "last column dropped": {"q": torch.nn.functional.pad(inputs["q"][..., :-1], (0, 1))},
    }
    assert not faults(GDN, (right[0].bfloat16(), right[1]), right)
    for name, change in mistakes.items():
        assert faults(GDN, reference.gdn_decode(**inputs | change), right), name
