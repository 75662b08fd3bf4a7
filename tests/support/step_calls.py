"""A call of each small op of a decoder's step, in each of its forms, at a real model's sizes."""

from functools import partial

import torch

from floorline import ops, step_ops


def step_calls():
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    for size, pairs, weight in ((128, 64, None), (256, 32, empty(256))):
        q, k, angles = empty(2, 1, 32, size), empty(2, 1, 8, size), empty(2, 1, pairs, dtype=torch.float32)
        cache = {"v": k, "k_cache": empty(2, 9, 8, size), "v_cache": empty(2, 9, 8, size)}
        cache["seq_lens"] = empty(2, dtype=torch.int32)
        yield partial(step_ops.rope, q, k, angles, angles, q_weight=weight, k_weight=weight, **cache)
        int8 = ops.Int8KVCache(2, 64, 8, size, device="meta")
        yield partial(step_ops.rope_int8, q, k, angles, angles, q_weight=weight, k_weight=weight, v=k, cache=int8)
    yield partial(step_ops.gated, empty(5, 1, 14336), empty(5, 1, 14336))
    yield partial(step_ops.gated, empty(5, 32, 128), empty(5, 32, 128), weight=empty(128))
    for tokens in (1, 100):
        yield partial(step_ops.short_conv, empty(2, tokens, 8192), empty(8192, 4), empty(2, 8192, 4))
    for n, alpha in ((5760, 1.702), (2880, None)):
        x, ids = empty(1, 4, 2880), empty(1, 4, dtype=torch.int32)
        yield partial(step_ops.expert_gemv, x, ids, empty(32, 2880, n), empty(32, n), alpha=alpha)
    turns = empty(9, 64, dtype=torch.float32)
    yield partial(step_ops.axial_rope, empty(1, 3, 7, 9, 4, 64), turns, 16, 40, weight=empty(64))
    for heads, table in ((40, (1, 128)), (32, (32, 128)), (32, (32, 64))):
        q, weight, angles = empty(1, 9, heads, 128), empty(heads * 128), empty(1, 9, *table, dtype=torch.float32)
        yield partial(step_ops.row_rope, q, weight, angles, angles, k=q, k_weight=weight, interleaved=table[1] == 128)
