"""The router: the golden vectors, ties and extremes, and the output check."""

import dataclasses
import json
import random

import pytest
import torch
from safetensors import safe_open
from support.kernels import DEVICE, fenced, inputs_of, kernel
from support.paths import shared

from floorline import ops
from floorline.hardware.device import H100
from floorline.kernels.moe_router import plan as planner
from floorline.kernels.moe_router import reference
from floorline.kernels.moe_router.cases import check_outputs
from floorline.kernels.moe_router.spec import BUILTINS

ROUTER = BUILTINS[0].name
both = pytest.mark.parametrize("implementation", [kernel, lambda: ops.use("reference")], ids=["kernel", "reference"])


def faults(inputs, got, top_k=6):
    outputs = (
        dict(zip(("ids", "weights"), each, strict=True)) for each in (got, reference.moe_router(**inputs, top_k=top_k))
    )
    return {name for name, fault in check_outputs(inputs, *outputs).items() if fault}


def route_logits(logits, bias=None, **options):
    """One token whose logits are these."""
    weight = torch.tensor(logits, dtype=torch.bfloat16, device=DEVICE)[:, None]
    bias = torch.tensor(bias or [0.0] * len(logits), device=DEVICE)
    return [t[0].tolist() for t in ops.moe_router(torch.ones_like(weight[:1]), weight, bias, **options)]


@both
@pytest.mark.parametrize("case", range(3))
def test_golden_vectors(implementation, case):
    with safe_open(shared("golden/moe_router.safetensors"), framework="pt") as stored:
        t = {
            name: stored.get_tensor(f"c{case}.{name}").to(DEVICE) for name in ("x", "weight", "bias", "ids", "weights")
        }
        scale = json.loads(stored.metadata()["cases"])[case]["scale"]
    with implementation():
        ids, weights = ops.moe_router(t["x"], t["weight"], t["bias"], scale=scale)
    assert torch.equal(ids, t["ids"])
    torch.testing.assert_close(weights, t["weights"], rtol=1e-4, atol=1e-6)


@both
def test_softmax_adds_the_bias_first_and_survives_large_logits_and_ties(implementation):
    with implementation():
        ids, weights = route_logits([512, 0, 512, -512], [0.0, 513.0, 0.0, 0.0], top_k=2, scale=2, scoring="softmax")
    assert ids == [1, 0]
    assert weights == pytest.approx((2 * torch.tensor([1.0, 0.0]).softmax(0)).tolist(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [2, *(pytest.param(n, marks=pytest.mark.gpu) for n in (40, 600))])
def test_softmax_with_no_bias_is_the_qwen_router_of_transformers(tokens):
    modeling = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
    inputs = inputs_of(ROUTER, M=tokens, D=64, E=128)
    router = modeling.Qwen3MoeTopKRouter(modeling.Qwen3MoeConfig(hidden_size=64, norm_topk_prob=True))
    router.weight.data = inputs["weight"].float()
    _, their_weights, their_ids = router(inputs["x"].float())
    with kernel():
        ids, weights = ops.moe_router(inputs["x"], inputs["weight"], top_k=8, scoring="softmax")
    assert torch.equal(ids.long(), their_ids)
    torch.testing.assert_close(weights, their_weights.detach(), rtol=1e-4, atol=1e-6)


def test_an_unknown_scoring_is_named():
    with pytest.raises(ValueError, match=r"^scoring: must be 'sqrt_softplus' or 'softmax', got 'sigmoid'"):
        route_logits([0, 1], top_k=1, scoring="sigmoid")


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes(seed):
    draw = random.Random(seed)
    experts = draw.choice([1, 7, 33, 130, 1024])
    top_k = draw.randint(1, min(experts, 32))
    inputs = inputs_of(ROUTER, seed, M=draw.randint(1, 3), D=draw.randint(1, 600), E=experts)
    inputs |= {name: inputs[name].half() for name in ("x", "weight") if seed % 2}
    with kernel():
        assert not faults(inputs, ops.moe_router(**inputs, top_k=top_k), top_k)


@both
def test_exact_ties_go_to_the_lower_id(implementation):
    with implementation():
        assert route_logits([1, 2, 1, 2, 1, 2, 1, 0])[0] == [1, 3, 5, 0, 2, 4]
        assert route_logits([-200] * 3, [-0.0, 0.0, -0.0], top_k=3) == [[0, 1, 2], [0, 0, 0]]
        assert route_logits([2, 1, 2, 2], top_k=3)[0] == [0, 2, 3]  # fewer values than places, and three at the top
        assert route_logits([1, 3, 0, 2, 2], top_k=2)[0] == [1, 3]  # for the last place alone


@both
def test_the_bias_only_ranks(implementation):
    with implementation():
        ids, weights = route_logits([36, 64, 100], [0.0, -20.0, -torch.inf], top_k=3, scale=3)
    assert (ids, weights) == ([0, 1, 2], pytest.approx([0.75, 1, 1.25]))


@both
def test_nan_ranks_first_and_the_ids_stay_distinct(implementation):
    with implementation():
        assert route_logits([1, 3, torch.nan, 2], top_k=3)[0] == [2, 1, 3]
        assert route_logits([torch.nan] * 7)[0] == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("logits", [[-20, -21], [-92, -93], [-0.5, 0.5], [19.5, 20.5], [3e38, 1e38]])
def test_scores_keep_their_precision_at_any_logit(logits):
    """log(1 + exp(z)) is 0 below z = -17, and near -92 exp(z) is subnormal and its root is about 1e-20."""
    scores = torch.nn.functional.softplus(torch.tensor(logits).bfloat16().double()).sqrt().sort(descending=True).values
    with kernel():
        assert route_logits(logits, top_k=2)[1] == pytest.approx((scores / (scores.sum() + 1e-20)).tolist(), rel=5e-5)


def test_a_width_of_zero_leaves_the_bias_to_choose():
    inputs = inputs_of(ROUTER, M=1, D=0, E=9)
    with kernel():
        assert torch.equal(ops.moe_router(**inputs)[0][0].long(), inputs["bias"].topk(6).indices)


@pytest.mark.parametrize("plan", [planner.Plan(16, 16, 64, 3, 2), planner.Plan(48, 32, 64, 2, 2, tma=True)])
def test_splits_and_ragged_tiles(plan):
    if plan.tma and DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs TMA")
    inputs = inputs_of(ROUTER, M=plan.rows + 1, D=200, E=40)
    with kernel(plan if DEVICE.type == "cuda" else dataclasses.replace(plan, tokens=32)):
        assert not faults(inputs, ops.moe_router(**inputs, top_k=1), 1)


def test_the_check_rejects_plausible_wrong_routers():
    inputs = inputs_of(ROUTER, M=8, D=256)
    x, weight, bias = (inputs[name] for name in ("x", "weight", "bias"))
    ids, weights = reference.moe_router(**inputs)

    def normalised(scores):
        return 1.5 * scores.gather(1, ids.long()) / scores.gather(1, ids.long()).sum(1, keepdim=True)

    assert not faults(inputs, (ids, weights))
    assert faults(inputs, reference.moe_router(**inputs | {"bias": 0 * bias})) == {"ids"}
    assert faults(inputs, (ids.flip(1), weights.flip(1))) == {"ids"}
    assert faults(inputs, (ids + 384, weights)) == {"ids"}
    assert faults(inputs, (ids, normalised(reference.scores_of(x, weight) + bias))) == {"weights"}
    assert faults(inputs, (ids, normalised(torch.nn.functional.softplus((x @ weight.T).float()).sqrt()))) == {"weights"}


def test_the_check_lets_a_tie_fall_either_way_but_not_twice_the_same():
    inputs = inputs_of(ROUTER, M=1, D=8, E=6)
    inputs |= {"x": 0 * inputs["x"], "bias": 0 * inputs["bias"]}
    ids, weights = reference.moe_router(**inputs)
    assert not faults(inputs, (ids.flip(1), weights))
    assert faults(inputs, (0 * ids, weights)) == {"ids"}


@pytest.mark.parametrize(
    ("experts", "options", "kind", "message"),
    [
        (5, {}, ValueError, "top_k: must be from 1 to 5"),
        (64, {"top_k": 33}, ValueError, "top_k: must be from 1 to 32"),
        (8, {"top_k": 0}, ValueError, "top_k: must be from 1"),
        (8, {"top_k": 2.0}, TypeError, "top_k: must be an int"),
        (8, {"scale": torch.nan}, ValueError, "scale: must be finite"),
        (1025, {}, ValueError, "weight: there must be 1 to 1024 experts"),
    ],
)
def test_bad_options_are_named(experts, options, kind, message):
    with pytest.raises(kind, match=f"^{message}"):
        ops.moe_router(**inputs_of(ROUTER, M=1, D=8, E=experts) | options)


@pytest.mark.parametrize("tokens", [1, 16])
def test_a_few_tokens_spread_the_weights_over_the_gpu(tokens):
    plan = planner.default(planner.Problem(tokens, 384, 5120, 6, True), H100)
    assert 384 // plan.columns * plan.splits * -(-tokens // plan.rows) >= 0.9 * H100.multiprocessors


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "width", "top_k"), [(200, 1096, 6), (1001, 9000, 32), (7, 8, 7)])
@pytest.mark.parametrize("tokens", [13, 99, 400])
def test_exact_logits_give_the_reference_s_ids_with_and_without_ties(tokens, experts, width, top_k):
    inputs = inputs_of(ROUTER, M=tokens, D=width, E=experts)
    x, weight = fenced(inputs["x"].round())[0], fenced((inputs["weight"] * width**0.5).round() / 4)[0]
    inputs |= {"x": x, "weight": weight, "bias": torch.zeros_like(inputs["bias"])}
    ids, weights = reference.moe_router(**inputs, top_k=top_k)
    got = ops.moe_router(**inputs, top_k=top_k)
    assert torch.equal(got[0], ids)
    torch.testing.assert_close(got[1], weights, rtol=1e-4, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [*(each["M"] for each in BUILTINS[0].workloads), 777, 1600, 20001])
def test_full_size(tokens):
    inputs = inputs_of(ROUTER, M=tokens)
    inputs["weight"][200], inputs["bias"][[7, 200]] = inputs["weight"][7], 9
    ids, weights = ops.moe_router(**inputs)
    assert not faults(inputs, (ids, weights))
    assert ids[:, :2].tolist() == [[7, 200]] * tokens
