# mypy: allow-untyped-defs
"""The kernel that quantises and stores tokens, with the same bits as `formats/mla.py`."""

import math

import triton
import triton.language as tl

from floorline.kernels.formats import mla
from floorline.kernels.mla_cache.plan import Args, Plan, Problem
from floorline.kernels.parts.convert import decode_e4m3, decode_ue8m0, encode_e2m1, encode_e4m3, encode_ue8m0
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.launch import Launch

DIM, V4_SCALED = tl.constexpr(mla.CHANNELS), tl.constexpr(mla.V4_SCALED)
FP4, V4 = tl.constexpr(mla.FP4_BYTES), tl.constexpr(mla.V4_BYTES)


@triton.jit(do_not_specialize=["count", "capacity", "page_size"])
def mla_store_kernel(
    kv, kv_stride, slots, cache, count, capacity, page_size, page_stride, code_stride, scale_start, scale_stride,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    group = tl.arange(0, DIM // GROUP)[None, :, None]
    index = tl.load(slots + token, token < count, -1).to(tl.int64)
    given = tl.load(kv + token * kv_stride + group * GROUP + tl.arange(0, GROUP), token < count, 0).to(tl.float32)
    amax = tl.max(tl.where(given == given, tl.abs(given), math.inf), 2, keep_dims=True)
    finite = amax < math.inf
    values, amax = tl.where(finite, given, 0.0), tl.where(finite, amax, 0.0)
    if FORMAT == FP4:
        scales = encode_e4m3(tl.maximum(tl.div_rn(amax, 6.0), 2.0**-9))
        low, high = encode_e2m1(tl.div_rn(values, decode_e4m3(scales))).reshape(TOKENS, DIM // GROUP, 8, 2).split()
        codes, scales = low | (high << 4), tl.where(finite, scales, 0x7F)
    else:
        ratio = tl.div_rn(tl.maximum(amax, 1e-4), 448.0) if FORMAT == V4 else tl.maximum(tl.div_rn(amax, 448.0), 1e-4)
        scales = encode_ue8m0(ratio)
        codes, scales = encode_e4m3(values * decode_ue8m0(254 - scales)), tl.where(finite, scales, 0xFF)
    BYTES: tl.constexpr = GROUP // 2 if FORMAT == FP4 else GROUP
    page, slot = cache + index // page_size * page_stride, index % page_size
    valid, start = (index >= 0) & (index < capacity), page + slot * code_stride + group * BYTES
    if FORMAT == V4:  # the last group stays in bf16, and has a byte of padding for its scale
        scaled, byte = group < V4_SCALED // GROUP, tl.arange(0, 2 * GROUP)
        bits = tl.where(given == given, given.to(tl.bfloat16).to(tl.int16, bitcast=True), 0x7FFF)
        tl.store(start + byte, tl.interleave(bits & 255, bits >> 8), valid & ~scaled)
        tl.store(start + tl.arange(0, BYTES), codes, valid & scaled)
        scales = tl.where(scaled, scales, 0)
    else:
        tl.store(start + tl.arange(0, BYTES), codes, valid)
    tl.store(page + scale_start + slot * scale_stride + group, scales, valid)


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    pages, page_size, token_bytes = args.cache.shape
    sizes = (problem.length, pages * page_size, max(page_size, 1), args.cache.strides[0])
    geometry = mla.page_geometry(page_size, token_bytes, args.layout)
    arguments = (args.kv, args.kv.strides[0], args.slots, args.cache, *sizes, *geometry)
    grid = (ceil_div(problem.length, plan.tokens), 1, 1)
    constants = (token_bytes, mla.GROUP[token_bytes], plan.tokens)
    return [Launch(mla_store_kernel, grid, (*arguments, *constants), {"num_warps": 2})]
