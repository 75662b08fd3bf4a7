"""The expert layer: transformers' own layers, lopsided and wild routing, and every plan at ragged sizes."""

import random

import pytest
import torch
from support.examples.moe import GPT_OSS, MOE, layer
from support.kernels import DEVICE, faults, fenced, generator, kernel
from support.paths import example

from floorline import ops
from floorline.kernels.formats.experts import apply_scales
from floorline.kernels.formats.numbers import decode_e2m1
from floorline.kernels.moe import plan as planner
from floorline.kernels.moe import reference
from floorline.kernels.moe.spec import MOE as SIGNATURE
from floorline.kernels.moe.spec import sizes
from floorline.kernels.planning import describe
from floorline.kernels.runtime.plan_choice import device_info

PROBLEM = planner.Problem(1, 2, 8, 96, 64, True)
PLANS = [*dict.fromkeys(each(PROBLEM, device_info(DEVICE)) for each in (planner.portable, planner.default))]
PLANS += [each for each in planner.candidates(PROBLEM, device_info(DEVICE)) if each not in PLANS]
every_plan = pytest.mark.parametrize("plan", PLANS, ids=describe)


def run(inputs, plan=None):
    with kernel(plan):
        return ops.moe(**inputs)


def check(inputs, plan=None):
    assert not faults(MOE, run(inputs, plan), reference.moe(**inputs))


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
    inputs = layer(200 if DEVICE.type == "cuda" else 35)
    inputs["ids"].fill_(1)
    inputs["w13_scale"][::2] = inputs["w2_scale"][::2] = 255
    check(inputs, plan)


@every_plan
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_out_of_range_are_skipped_whatever_their_weights(dtype, plan):
    inputs, extreme = layer(4, biases=True), torch.iinfo(dtype)
    ids = [[-1, 2], [3, extreme.max], [0, extreme.min], [(extreme.max >> 1) + 2, 0]]  # in int64, 1 modulo 2^32
    inputs["ids"] = torch.tensor(ids, dtype=dtype, device=DEVICE)
    inputs["weights"][(inputs["ids"] < 0) | (inputs["ids"] > 2)] = torch.nan
    size = planner.workspace_bytes(planner.Problem(4, 2, 3, 96, 64, True), plan)
    workspace, intact = fenced(torch.full((size,), 127, dtype=torch.uint8, device=DEVICE))
    got = run(inputs | {"workspace": workspace}, plan)
    assert intact() and not got[1].any()
    assert not faults(MOE, got, reference.moe(**inputs))


@every_plan
def test_nan_spoils_only_its_own_token_and_passes_the_clamps(plan):
    inputs = layer(3) | GPT_OSS
    inputs["x"][1, 5] = torch.nan
    assert run(inputs, plan).isnan().float().mean(1).tolist() == [0, 1, 0]


def drawn_layer(draw, tokens, experts, groups):
    sizes = (draw.randint(1, experts), draw.randint(1, 4), 32 * draw.randint(1, groups), 32 * draw.randint(1, groups))
    inputs = loud(layer(draw.randint(1, tokens), *sizes, biases=draw.random() < 0.5, seed=draw.getrandbits(8)))
    return inputs | {name: value for name, value in GPT_OSS.items() if draw.random() < 0.5}


@pytest.mark.parametrize("seed", range(3))
def test_random_sizes_and_options(seed):
    check(drawn_layer(random.Random(seed), tokens=3, experts=3, groups=5))


@pytest.mark.gpu
@every_plan
@pytest.mark.parametrize("seed", range(4))
def test_random_sizes_and_options_with_many_tiles(seed, plan):
    check(drawn_layer(random.Random(seed), tokens=900, experts=40, groups=50), plan)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64, 1024])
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


def test_the_floor_counts_only_the_experts_that_a_token_chose():
    work = SIGNATURE.work({"M": 1, **sizes(32, 4, 2880, 2880)}, {})
    assert (work.read_bytes, work.flops) == (4 * 3 * 2880**2 * 17 // 32 + 2 * 2880 + 32, 2 * 4 * 3 * 2880**2)
