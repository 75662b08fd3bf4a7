"""A whole layer of experts from floorline's ops, checked against plain torch and replayed as one CUDA graph.

    python examples/expert_layer.py [--tokens N] [--experts N] [--width N] [--inner N]

The weights are random. On a GPU the default sizes are DeepSeek-V4.1-Flash's, which take 8 GB; on a CPU they are small.
"""

import argparse
from typing import NamedTuple

import torch
from torch.nn.functional import silu, softplus

from floorline import ops

TOP_K, SCALE = 6, 1.5
E2M1 = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]  # by code


class Weights(NamedTuple):
    w: torch.Tensor
    w_scale: torch.Tensor


class Layer(NamedTuple):
    router: torch.Tensor
    bias: torch.Tensor
    gate_up: Weights
    down: Weights


def random_layer(experts, width, inner, device):
    def weights(n, k):
        each = [ops.quantize_weights_fp4(torch.randn(n, k, device=device) * k**-0.5) for _ in range(experts)]
        return Weights(*map(torch.stack, zip(*each, strict=True)))

    router = (torch.randn(experts, width, device=device) * width**-0.5).bfloat16()
    return Layer(router, 0.1 * torch.randn(experts, device=device), weights(2 * inner, width), weights(width, inner))


def forward(layer, x):
    """Run the layer. Nothing here waits for the GPU, so a graph of it follows the routing of new tokens."""
    ids, weights = ops.moe_router(x, layer.router, layer.bias, top_k=TOP_K, scale=SCALE)
    return ops.moe(x, ids, weights, *layer.gate_up, *layer.down)


def dequantized(w, w_scale):
    codes = torch.stack([w & 15, w >> 4], -1).flatten(-2).long()
    groups = torch.tensor(E2M1, device=w.device)[codes].unflatten(-1, (-1, 32))
    return (groups * (w_scale.float() - 127).exp2()[..., None]).flatten(-2)


def plain_forward(layer, x):
    """Run the layer an expert at a time, on dequantised weights, in fp32."""

    def project(rows, w, w_scale):
        return rows.float() @ dequantized(w, w_scale).T

    scores = softplus(x.float() @ layer.router.float().T).sqrt()
    ids, acc = (scores + layer.bias).topk(TOP_K).indices, torch.zeros_like(x, dtype=torch.float32)
    weights = SCALE * scores / scores.gather(1, ids).sum(1, keepdim=True)
    for expert in ids.unique().tolist():
        tokens = (ids == expert).any(1)
        gate, up = project(x[tokens], *(t[expert] for t in layer.gate_up)).chunk(2, 1)
        acc[tokens] += weights[tokens, expert, None] * project(silu(gate) * up, *(t[expert] for t in layer.down))
    return acc


def as_graph(layer, x):
    """Return a function that computes the layer for whatever `x` then holds."""
    forward(layer, x)  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = forward(layer, x)
    return lambda: (graph.replay(), y)[1]


def main(arguments=None):
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, full, small in (("tokens", 16, 4), ("experts", 384, 8), ("width", 5120, 128), ("inner", 2304, 64)):
        parser.add_argument(f"--{name}", type=int, default=full if on_gpu else small)
    sizes, device = parser.parse_args(arguments), "cuda" if on_gpu else "cpu"
    if sizes.tokens < 1 or sizes.experts < TOP_K or any(n < 32 or n % 32 for n in (sizes.width, sizes.inner)):
        parser.error(f"give at least 1 token and {TOP_K} experts, and widths that are multiples of 32")
    torch.manual_seed(0)
    layer = random_layer(sizes.experts, sizes.width, sizes.inner, device)
    x = torch.zeros(sizes.tokens, sizes.width, dtype=torch.bfloat16, device=device)
    run = as_graph(layer, x) if on_gpu else lambda: forward(layer, x)
    expected = plain_forward(layer, x.normal_())
    error = float((run() - expected).norm() / expected.norm())
    print(f"relative error against plain torch: {error:.1e}")
    if on_gpu:
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before.record()
        for _ in range(20):
            run()
        after.record()
        after.synchronize()
        print(f"one replay of the graph: {before.elapsed_time(after) / 20 * 1e3:.0f} us")
    return error


if __name__ == "__main__":
    main()
