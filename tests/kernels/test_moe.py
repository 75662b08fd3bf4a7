"""The expert layer: transformers' own layers, lopsided and wild routing, and every plan at ragged sizes."""

import itertools
import random

import pytest
import torch
from support.examples.moe import GPT_OSS, MOE, layer
from support.kernels import DEVICE, faults, fenced, generator, kernel
from support.paths import example

from floorline import ops
from floorline.hardware.device import H100
from floorline.kernels.formats.experts import apply_scales
from floorline.kernels.formats.numbers import decode_e2m1
from floorline.kernels.moe import plan as planner
from floorline.kernels.moe import reference
from floorline.kernels.moe.spec import MOE as SIGNATURE
from floorline.kernels.moe.spec import sizes
from floorline.kernels.planning import describe
from floorline.kernels.runtime.plan_choice import device_info

# On an H100: ragged tiles and steps, more steps than stages, and rows of scales that are not aligned.
WIDTH, INNER = (1312, 352) if DEVICE.type == "cuda" else (96, 64)
PROBLEM = planner.Problem(1, 2, 8, WIDTH, INNER, True)
PLANS = [
    *dict.fromkeys([planner.portable(PROBLEM, device_info(DEVICE)), *planner.candidates(PROBLEM, device_info(DEVICE))])
]
every_plan = pytest.mark.parametrize("plan", PLANS, ids=describe)


def run(inputs, plan=None):
    with kernel(plan):
        return ops.moe(**inputs)


def check(inputs, plan=None):
    assert not faults(MOE, run(inputs, plan), reference.moe(**inputs))


def gpt_oss_layer(tokens, experts=3):
    return layer(tokens, experts, 2, WIDTH, INNER, biases=True) | GPT_OSS


def dequantized(inputs, name):
    return apply_scales(decode_e2m1(inputs[name]), inputs[f"{name}_scale"])


def loud(inputs):
    """Make a third of the gates and ups reach a limit of 7."""
    return inputs | {"x": inputs["x"] * 16}


def router_of(module, inputs):
    """Give a router weights that are exact in bf16, and return them."""
    weight = (torch.randn(module.weight.shape, generator=generator(), device=DEVICE) / 256).bfloat16()
    module.weight.data = weight.float()
    return inputs["x"], weight


@pytest.mark.slow
@torch.no_grad()
def test_matches_the_gpt_oss_layer_of_transformers_on_a_checkpoints_tensors():
    modeling = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    inputs = loud(layer(4, experts=5, biases=True))
    config = modeling.GptOssConfig(hidden_size=96, intermediate_size=64, num_local_experts=5, num_experts_per_tok=2)
    config._experts_implementation = "eager"
    mlp = modeling.GptOssMLP(config).to(DEVICE)
    for ours, theirs in (("w13", "gate_up_proj"), ("w2", "down_proj")):
        blocks = inputs[ours].unflatten(2, (-1, 16))
        getattr(mlp.experts, theirs).copy_(convert_moe_packed_tensors(blocks, inputs[f"{ours}_scale"]))
        getattr(mlp.experts, f"{theirs}_bias").copy_(inputs[f"{ours}_bias"])
    bias = torch.linspace(-1, 1, 5, device=DEVICE).bfloat16()
    mlp.router.bias.copy_(bias)
    with kernel():
        ids, weights = ops.moe_router(*router_of(mlp.router, inputs), bias, top_k=2, scoring="softmax")
    got = run(inputs | {"ids": ids, "weights": weights} | GPT_OSS)
    assert not faults(MOE, got, mlp(inputs["x"].float()[None])[0][0])


@pytest.mark.slow
@torch.no_grad()
def test_matches_the_deepseek_v4_layer_of_transformers():
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    inputs = loud(layer(4, experts=5))
    config = modeling.DeepseekV4Config(
        hidden_size=96, moe_intermediate_size=64, n_routed_experts=5, num_experts_per_tok=2
    )
    config._experts_implementation = "eager"
    router, experts = modeling.DeepseekV4TopKRouter(config).to(DEVICE), modeling.DeepseekV4Experts(config).to(DEVICE)
    experts.gate_up_proj.copy_(dequantized(inputs, "w13"))
    experts.down_proj.copy_(dequantized(inputs, "w2"))
    bias = router.e_score_correction_bias.copy_(torch.linspace(0, 0.2, 5))
    with kernel():
        ids, weights = ops.moe_router(*router_of(router, inputs), bias, top_k=2, scale=config.routed_scaling_factor)
    got = run(inputs | {"ids": ids, "weights": weights, "limit": config.swiglu_limit})
    _, their_weights, their_ids = router(inputs["x"].float())
    assert not faults(MOE, got, experts(inputs["x"].float(), their_ids, their_weights))


@every_plan
def test_no_tokens(plan):
    assert run(layer(0), plan).shape == (0, 96)


@every_plan
def test_one_expert_owns_every_pair_and_the_others_are_not_read(plan):
    inputs = gpt_oss_layer(200 if DEVICE.type == "cuda" else 35)
    inputs["ids"].fill_(1)
    inputs["w13_scale"][::2] = inputs["w2_scale"][::2] = 255
    check(inputs, plan)


@every_plan
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_out_of_range_are_skipped_whatever_their_weights(dtype, plan):
    inputs, extreme = gpt_oss_layer(4), torch.iinfo(dtype)
    ids = [[-1, 2], [3, extreme.max], [0, extreme.min], [(extreme.max >> 1) + 2, 0]]  # in int64, 1 modulo 2^32
    inputs["ids"] = torch.tensor(ids, dtype=dtype, device=DEVICE)
    inputs["weights"][(inputs["ids"] < 0) | (inputs["ids"] > 2)] = torch.nan
    size = planner.workspace_bytes(planner.Problem(4, 2, 3, WIDTH, INNER, True), plan)
    workspace, intact = fenced(torch.full((size,), 127, dtype=torch.uint8, device=DEVICE))
    got = run(inputs | {"workspace": workspace}, plan)
    assert intact() and not got[1].any()
    assert not faults(MOE, got, reference.moe(**inputs))


@every_plan
def test_nan_spoils_only_its_own_token_and_passes_the_clamps(plan):
    inputs = gpt_oss_layer(3)
    inputs["x"][1, 5] = torch.nan
    assert run(inputs, plan).isnan().sum(1).tolist() == [0, WIDTH, 0]


@pytest.mark.parametrize("seed", range(3))
def test_random_sizes_and_options(seed):
    draw = random.Random(seed)
    tokens, experts, top_k, width, inner = (draw.randint(1, most) for most in (3, 3, 4, 5, 5))
    inputs = loud(layer(tokens, experts, top_k, 32 * width, 32 * inner, biases=draw.random() < 0.5, seed=seed))
    check(inputs | {name: value for name, value in GPT_OSS.items() if draw.random() < 0.5})


@pytest.mark.gpu
@every_plan
@pytest.mark.parametrize("gpt_oss", [False, True])
def test_groups_of_every_height_with_more_tiles_than_sms(gpt_oss, plan):
    inputs = gpt_oss_layer(2500, 60) if gpt_oss else layer(2500, 60, 2, WIDTH, INNER)
    inputs["ids"] = (torch.rand(2500, 2, generator=generator(), device=DEVICE) ** 0.5 * 60).int()
    check(inputs, plan)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64])
def test_weights_past_4_gib(tokens):
    inputs = layer(tokens, 384, 6, 5120, 2304)
    inputs["ids"] = 383 - inputs["ids"] % 7
    check(inputs)


def test_the_example_matches_plain_torch():
    """On a GPU, as a graph that was captured on other tokens."""
    size = ["--tokens=40", "--experts=16", "--width=512", "--inner=256"] if DEVICE.type == "cuda" else ["--tokens=1"]
    with kernel():
        assert example("expert_layer").main(size) < 5e-3


def test_the_check_rejects_plausible_wrong_kernels():
    inputs = loud(layer(6, biases=True)) | GPT_OSS
    wanted = reference.moe(**inputs)
    assert not faults(MOE, wanted.bfloat16(), wanted)
    for wrong in ({"interleaved": False}, {"limit": None}, {"up_offset": 0}, {"w13_bias": None}, {"w2_bias": None}):
        assert faults(MOE, reference.moe(**inputs | wrong).bfloat16(), wanted), wrong


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", (2, 48), "D must be a multiple of 32"),
        ("ids", (2, 33), "a token must have 1 to 32 experts"),
        ("weights", (2, 1), r"shape must be \[2, 2\]"),
        ("w13", (3, 96, 48), "an expert's rows must be a multiple of 64"),
        ("w2", (3, 96, 64), r"shape must be \[3, 96, 32\]"),
        ("w2_bias", (3, 128), r"shape must be \[3, 96\]"),
        ("limit", 0, "must be positive"),
        ("alpha", torch.inf, "must be finite"),
        ("interleaved", "yes", "must be a bool"),
    ],
)
def test_bad_arguments_are_named(name, value, message):
    inputs = layer(2, biases=True)
    with pytest.raises((TypeError, ValueError), match=f"^{name}: {message}"):
        ops.moe(**inputs | {name: inputs[name].new_empty(value) if isinstance(value, tuple) else value})


@pytest.mark.parametrize(
    ("experts", "top_k", "width", "inner", "last"), [(32, 4, 2880, 2880, 4), (384, 6, 5120, 2304, 8)]
)
def test_a_few_tokens_skip_the_sort_and_more_get_ever_taller_tiles(experts, top_k, width, inner, last):
    plans = [planner.default(planner.Problem(2**n, top_k, experts, width, inner, True), H100) for n in range(14)]
    assert [2**n for n, plan in enumerate(plans) if plan.direct][-1] == last
    assert [plan.rows for plan in plans] == sorted(plan.rows for plan in plans)
    assert {plan.implementation for plan in plans} == {"hopper"}


def test_the_jobs_of_a_row_cover_it():
    for k, top_k in itertools.product(range(32, 9000, 32), (1, 2, 6)):
        problem = planner.Problem(1, top_k, 8, k, k, True)
        assert planner.gate_up_jobs(problem).warps in (2, 4, 8)
        for chunks, parts, _ in (planner.gate_up_jobs(problem), planner.down_jobs(problem)):
            assert chunks in (2, 4, 6) and (parts - 1) * chunks * 128 < k <= parts * chunks * 128


def test_the_floor_counts_only_the_experts_that_a_token_chose():
    work = SIGNATURE.work({"M": 1, **sizes(32, 4, 2880, 2880)}, {})
    assert (work.read_bytes, work.flops) == (4 * 3 * 2880**2 * 17 // 32 + 2 * 2880 + 32, 2 * 4 * 3 * 2880**2)
