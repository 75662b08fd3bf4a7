"""Which operators share a kernel, what the groups are called, and which op does them."""

import importlib.util
import json
import random
import re
from graphlib import TopologicalSorter

import pytest
import torch
from support.paths import ROOT
from torch import nn
from torch.nn import functional as F

from floorline import fusion, ops
from floorline.fusion.grouping import matching
from floorline.fusion.grouping.graph import graph_of
from floorline.results.ceilings import ASSUMED_LATENCY_US

pytestmark = pytest.mark.filterwarnings("ignore:.* no PyTorch operator wrote")  # operands are made in the chains


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def predicted(function, *args):
    return fusion.predict(fusion.trace(function, *args))


def norm(x, weight):
    y = x.float()
    return weight * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def attend(q, k, v, change=lambda scores: scores):
    return change(q @ k.mT * 0.1).float().softmax(-1).to(q.dtype) @ v


TOKEN, TOKENS, GAIN, SQUARE = meta(1, 4096), meta(2048, 4096), meta(4096), meta(4096, 4096)
W, W2, ROUTER, IDS = meta(8192, 4096), meta(8192, 4096), meta(128, 4096), meta(2048, dtype=torch.long)
QUERY, QUERIES, K, V = meta(2, 8, 1, 64), meta(2, 8, 512, 64), meta(2, 8, 512, 64), meta(2, 8, 512, 64)

ONE_KERNEL = {
    "a bias and an activation after a product": lambda: F.gelu(TOKENS @ W.T + 1),
    "a gate over the halves of a product": lambda: torch.mul(*(TOKENS @ W.T).chunk(2, -1)),
    "a router": lambda: (TOKENS @ ROUTER.T).softmax(-1).topk(8),
    "a few rows prepared for a product": lambda: F.layer_norm(TOKEN, [4096]) @ W.T,
    "weights dequantised for a few rows": lambda: TOKEN @ (meta(8192, 4096, dtype=torch.int8) * GAIN).T,
    "rows gathered for a product": lambda: TOKENS[IDS] @ W.T,
    "two reductions of a row": lambda: (TOKENS - TOKENS.mean(-1, keepdim=True)).softmax(-1),
    "a column's mean taken from it": lambda: SQUARE - SQUARE.mean(0),
    "a norm and scales for its blocks": lambda: norm(TOKENS, GAIN).view(2048, 32, 128).abs().amax(-1),
    "rows and columns of small matrices": lambda: meta(2048, 4, 4).softmax(-1).softmax(-2),
    "a stencil over pointwise values": lambda: (y := TOKENS.exp())[1:] - y[:-1],
    "attention with a softcap": lambda: attend(QUERIES, K, V, torch.tanh),
    "a convolution's activation": lambda: F.conv2d(meta(1, 8, 64, 64), meta(8, 8, 3, 3)).relu(),
}
TWO_KERNELS = {
    "two products in a row": lambda: (TOKENS @ W.T).relu() @ W2,
    "two products of one token": lambda: (TOKEN @ W.T).relu() @ W2,
    "a wide row reduced after a product": lambda: (TOKENS @ W.T).softmax(-1),
    "a column reduced after a product": lambda: (TOKENS @ ROUTER.T).sum(0),
    "many rows normalised for a product": lambda: norm(TOKENS, GAIN) @ W.T,
    "rows pooled for a product": lambda: TOKENS.mean(0, keepdim=True) @ W.T,
    "rows and then columns": lambda: SQUARE.softmax(-1).softmax(0),
    "the same by a transposed copy": lambda: SQUARE.softmax(-1).T.contiguous().softmax(-1),
    "the rows' means taken from the columns": lambda: SQUARE - SQUARE.mean(-1),
    "a sum of everything": lambda: TOKENS / TOKENS.sum(),
    "a sum of the rows' sums": lambda: TOKENS.sum(-1).sum(),
    "a product and its transpose": lambda: (y := SQUARE @ SQUARE) + y.T,
    "a stencil over a product": lambda: (y := TOKENS @ W.T)[1:] - y[:-1],
    "a product's rows reordered": lambda: (TOKENS @ W.T)[IDS],
    "a small product broadcast": lambda: TOKENS * (TOKEN @ SQUARE),
    "a scatter's result": lambda: TOKENS.index_add_(0, IDS, meta(2048, 4096)) * 2,
    "a scatter into zeros": lambda: torch.zeros_like(TOKENS).index_add_(0, IDS, TOKENS),
    "a sort": lambda: TOKENS.sort().values * 2,
    "attention whose weights are returned": lambda: ((p := (QUERIES @ K.mT).softmax(-1)) @ V, p),
    "attention and its output projection": lambda: attend(QUERY, K, V).view(2, 512) @ meta(512, 512),
}


@pytest.mark.parametrize("chain", ONE_KERNEL | TWO_KERNELS)
def test_what_one_kernel_can_run(chain):
    found = predicted((ONE_KERNEL | TWO_KERNELS)[chain])
    assert ([len(group.stages) for group in found.groups] == [len(found.stages)]) == (chain in ONE_KERNEL)


def route(x, scale=1.5):
    scores = F.softplus(x @ ROUTER.T).sqrt()
    ids = (scores + meta(128)).topk(6).indices
    picked = scores.gather(1, ids)
    return ids, picked / (picked.sum(-1, keepdim=True) + 1e-20) * scale


def delta_rule(state, q, k, v, g, beta):
    state = state * g.exp()
    state = state + k * ((v - (state * k).sum(-2, keepdim=True)) * beta)
    return (state * q).sum(-2), state


HEAD_INPUTS = [meta(8, *shape) for shape in ((64, 64), (64, 1), (64, 1), (1, 64), (1, 1), (1, 1))]


@pytest.mark.parametrize(
    ("function", "op", "note"),
    [
        (lambda: norm(TOKENS, GAIN), "rmsnorm", ""),
        (lambda: TOKENS / ((TOKENS * TOKENS).mean(-1, keepdim=True) + 1e-6).sqrt() * GAIN, "rmsnorm", ""),
        (lambda: (F.rms_norm(s := TOKENS + TOKENS.view(2048, 4096), [4096], GAIN), s), "rmsnorm", ""),
        (lambda: norm(TOKENS, 1 + GAIN), "rmsnorm", "with weight_offset=1"),
        (lambda: norm(TOKENS, GAIN).relu(), "rmsnorm", "leaves out relu"),
        (lambda: norm(TOKENS - TOKENS.mean(-1, keepdim=True), GAIN), None, ""),
        (lambda: norm(TOKEN, GAIN) @ W.T, "rmsnorm_gemv", ""),
        (lambda: ((y := norm(TOKEN, GAIN)) @ W.T, y @ W2.T), "rmsnorm_gemv", "with the weights concatenated"),
        (lambda: ((y := norm(TOKEN, GAIN)) @ W.T, y), "rmsnorm", ""),
        (lambda: F.linear(norm(TOKEN, GAIN), W, meta(8192)), "rmsnorm", ""),
        (lambda: (TOKEN @ W2.T) * F.silu(TOKEN @ W.T), "swiglu_gemv", ""),
        (lambda: F.silu((y := TOKEN @ W.T)[:, :4096]) * y[:, 4096:], "swiglu_gemv", ""),
        (lambda: F.silu(TOKENS @ W.T) * (TOKENS @ W2.T), None, ""),
        (lambda: F.gelu(TOKEN @ W.T) * (TOKEN @ W2.T), None, ""),
        (lambda: attend(QUERY, K, V), "gqa_decode", ""),
        (lambda: attend(*(meta(*x.shape, dtype=torch.float) for x in (QUERY, K, V))), "gqa_decode", "only in bfloat16"),
        (
            lambda: F.scaled_dot_product_attention(QUERY, *(x[:, :2].repeat(1, 4, 1, 1) for x in (K, V))),
            "gqa_decode",
            "",
        ),
        (lambda: attend(QUERIES, K, V, lambda s: s + meta(512, 512)), "attention", "if the mask is the causal one"),
        (lambda: attend(QUERIES, K, V, lambda s: s + meta(8, 512, 512)), None, ""),
        (lambda: attend(QUERIES, K, V, torch.sin), None, ""),
        (lambda: attend(QUERIES, K, V[..., :32]), None, ""),
        (lambda: route(TOKENS), "moe_router", ""),
        (lambda: delta_rule(*HEAD_INPUTS), "gdn_decode", ""),
    ],
)
def test_the_op_that_does_a_group(function, op, note):
    best = predicted(function).groups[0]
    assert (best.op, best.op_note.partition(" or ")[0]) == (op, note)


@pytest.mark.filterwarnings("ignore:stage .* internally")
@pytest.mark.parametrize(
    ("demo", "op"),
    [("f1", "rmsnorm_gemv"), ("f2", "swiglu_gemv"), *((demo, "gqa_decode") for demo in ("f4", "gqa", "paged", "int8"))],
)
def test_a_demo_is_one_group_of_its_declared_stages(demo, op):
    chain, inputs, _ = fusion.build_demo(demo, device="meta")
    (group,) = (found := fusion.predict(chain.trace(inputs))).groups
    assert (group.op, group.op_note, group.modules) == (op, "", [stage.name for stage in found.stages])
    assert group.gain_us == pytest.approx(found.gain_us)


def test_a_rotation_is_told_from_other_sums_of_products():
    (x1, x2, x3, _), cos, sin = TOKENS.chunk(4, -1), meta(1024), meta(1024)
    assert predicted(lambda: x1 * cos - x2 * sin).groups[0].steps == ["rope"]
    assert predicted(lambda: x1 * cos - x2 * x3).groups[0].steps == ["mul", "mul", "sub"]


def test_every_pattern_names_a_public_op():
    assert {pattern.op for pattern in matching.patterns()} <= {*ops.__all__}


def test_a_groups_gain_is_its_launches_and_the_reads_that_go():
    x, per_us = meta(2**19), 0.32e6  # a MiB, and a T4's bytes in a microsecond
    found = fusion.predict(fusion.trace(lambda: (x.sin() * x).sort().values.exp().neg()), "T4")
    gains = [ASSUMED_LATENCY_US + reads * x.nbytes / per_us for reads in (2, 1)]
    assert [group.stages for group in found.groups] == [[0, 1], [3, 4]]
    assert [group.gain_us for group in found.groups] == pytest.approx(gains)
    assert found.groups_gain_us == pytest.approx(sum(gains))


def test_a_result_that_another_kernel_needs_is_still_written():
    x = meta(2**27)
    private, shared = predicted(lambda: x.sin().cos()), predicted(lambda: ((y := x.sin()).cos(), y.sort()))
    assert private.groups[0].gain_us - shared.groups[0].gain_us == pytest.approx(x.nbytes / 3.35e6)


def test_groups_of_random_chains_are_disjoint_and_can_run_in_some_order():
    rng, weight = random.Random(0), meta(256, 256)
    operators = [
        *(torch.add, torch.mul, torch.Tensor.add_, torch.Tensor.copy_, torch.matmul),
        lambda a, b: a.T.contiguous(),
        lambda a, b: a @ weight,
        lambda a, b: a.softmax(rng.choice((0, 1))),
        lambda a, b: a - b.mean(rng.choice((0, 1, None)), keepdim=True),
        lambda a, b: a.sort().values,
        lambda a, b: norm(a, b[0]),
        lambda a, b: torch.cat((-a[:, 128:], b[:, :128]), -1),
    ]

    def chain():
        values = [meta(256, 256), meta(256, 256)]
        for _ in range(12):
            values.append(rng.choice(operators)(*rng.sample(values[-4:], 2)))
        return values[-1]

    for _ in range(12):
        groups = fusion.predict(traces := fusion.trace(chain)).groups
        kernel = {stage: group.stages[0] for group in groups for stage in group.stages}
        assert len(kernel) == sum(len(group.stages) for group in groups) > 0
        order = TopologicalSorter()
        for node in graph_of(traces):
            for pair in ([kernel.get(each.stage, each.stage) for each in (later, node)] for later in node.successors):
                if pair[0] != pair[1]:
                    order.add(*pair)
        order.prepare()  # raises on a cycle


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)

    def forward(self, x):
        return x + self.down(nn.Tanh()(self.act(self.up(x))))


def test_modules_are_named_by_their_paths():
    with torch.device("meta"):
        block, other, x = Block(), Block(), torch.empty(512, 64)
    for function in (block, block.forward, lambda x: block(x)):
        assert [group.modules for group in predicted(function, x).groups] == [["up", "act", "Block"], ["down", "Block"]]
    names = [stage.module for stage in predicted(lambda: other(block(x)).sum()).stages]
    assert [names[0], names[5], names[-1]] == ["Block.up", "Block#2.up", "lambda"]


def test_tracing_leaves_no_hook_behind_when_a_module_fails():
    with pytest.raises(RuntimeError):
        fusion.trace(Block(), torch.empty(3))
    assert not nn.modules.module._global_forward_hooks and not nn.modules.module._global_forward_pre_hooks


def test_the_command_leads_with_the_gain_and_lists_a_repeated_group_once(fusion_command, tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\nfrom torch.nn import *\ndef build():\n"
        "    return Sequential(*(Sequential(Linear(512, 512), GELU()) for _ in range(8))), torch.ones(512, 512)"
    )
    target = f"{tmp_path}/model.py:build"
    found, out = json.loads(fusion_command("predict", target, "--json").out), fusion_command("predict", target).out
    assert found["groups"][0]["modules"] == ["Sequential.0.0", "Sequential.0.1"] and len(found["groups"]) == 8
    assert f"can gain {8 * found['groups'][0]['gain_us']:.2f} of" in out.splitlines()[0]
    assert "Sequential.* (0, 1)" in out and out.count("2 kernels, 8 times: linear, gelu") == 1
    assert "addmm" not in out and "Sequential.7.0 linear: addmm" in re.sub(
        r" +", " ", fusion_command("predict", target, "--stages").out
    )


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("transformers")
    spec = importlib.util.spec_from_file_location("fusion_layer", ROOT / "examples/fusion_layer.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.slow
def test_the_groups_of_a_llama_layer(example):
    (_, decode), (_, prefill) = map(example.predicted_groups, (example.DECODE, example.PREFILL))
    assert [group.op for group in decode.values()] == [
        "rmsnorm_gemv",
        None,
        "gqa_decode",
        "rmsnorm",
        "swiglu_gemv",
        None,
    ]
    assert [group.op for group in prefill.values()] == ["rmsnorm", None, "attention", "rmsnorm", None, None]
    assert decode["norm"].modules == ["input_layernorm", *(f"self_attn.{each}_proj" for each in "qkv")]
    assert decode["rope"].steps == prefill["rope"].steps == ["rope", "rope", "scatter", "scatter"]


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 16])
def test_the_examples_fused_layer_is_transformers_own(example, tokens):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        layer = example.Layer(tokens, 16, sizes, torch.float16)
    assert fusion.trace(layer.fused, layer.x, ()) == fusion.trace(layer.unfused, layer.x)
    expected = layer.unfused(layer.x)
    for cache in (layer.cache.k, layer.cache.v):
        cache[:, :, -tokens:] = torch.nan
    torch.testing.assert_close(layer.fused(layer.x, example.PARTS), expected, atol=4e-3, rtol=0)
