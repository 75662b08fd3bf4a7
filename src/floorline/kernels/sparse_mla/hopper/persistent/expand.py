# mypy: allow-untyped-defs, disable-error-code="assignment, attr-defined"
"""Decode's producer: two warpgroups that load the listed tokens' codes, and store them dequantised.

Shared memory has no room for codes, so they wait in registers. Each half of a step is loaded while the half before it
is stored, and is asked into L2 earlier. A warp has eight keys, and a thread 32 of each 128 channels of one of them.
"""

from typing import Any, NamedTuple

import triton.language as tl

from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit
from floorline.kernels.sparse_mla.hopper.decode.gather import ALIGN, prefetch_lists
from floorline.kernels.sparse_mla.hopper.dequant import convert_scales, fp4_in_order, fp8_in_order, spread
from floorline.kernels.sparse_mla.hopper.persistent import pipeline as pipe
from floorline.kernels.sparse_mla.hopper.persistent.pipeline import TILE, TILE_BYTES
from floorline.kernels.sparse_mla.hopper.registers import (
    ld_global_or,
    prefetch_line,
    repeated,
    st_shared,
    st_shared_u8,
)
from floorline.kernels.sparse_mla.indices import (
    FP4,
    FP8,
    V4,
    V4_SCALED,
    in_first_list,
    index_addresses,
    is_valid,
    load_lengths,
    slot_addresses,
)


class Cursor(NamedTuple):
    row: Any
    odd: Any  # whether the CTA has had an odd number of rows before it
    step: Any
    lengths: Any


class Tokens(NamedTuple):
    """Where a step's tokens are."""

    codes: Any  # the address of the thread's first
    scales: Any
    keys: Any  # a bit for each of the warp's valid keys


@jit
def _first_step(row, odd, lists):
    lengths = load_lengths(lists, gl.maximum(row, 0))
    return Cursor(row, odd, row * 0, (ptx.opaque(lengths[0]), ptx.opaque(lengths[1])))


@jit
def _is_last(cursor):
    return cursor.step + 1 >= (cursor.lengths[0] + TILE - 1 >> 6) + (cursor.lengths[1] + TILE - 1 >> 6)


@jit
def _load_index(cursor, lists, thread):
    key = (thread >> 5 << 3) + (thread & 7)
    address, listed = index_addresses(lists, cursor.row, cursor.lengths, cursor.step, key, TILE)
    return ld_global_or(address, listed & (cursor.row >= 0), -1)


@constexpr_function
def _load_ptx(kind, words, offset):
    names = [f"${i}" for i in range(words)]
    target = "{" + ", ".join(names) + "}" if words > 1 else names[0]
    zeros = "".join(f"mov.b32 {name}, 0; " for name in names)
    return f"{zeros}@${words + 1} ld.global{kind} {target}, [${words} + {offset}];", "=&r," * words + "l,b"


@jit
def _load_words(address, OFFSET: gl.constexpr, valid, KIND: gl.constexpr, WORDS: gl.constexpr):
    PTX: gl.constexpr = _load_ptx(KIND, WORDS, OFFSET)
    return gl.inline_asm_elementwise(PTX[0], PTX[1], [address, valid], repeated(gl.int32, WORDS), False, 1)


@jit
def _share(thread):
    """Return which 32 of each 128 channels the thread has."""
    return (thread >> 3 & 2) | (thread & 1)


@jit
def _locate(index, lists, caches, divisors, thread, LIST: gl.constexpr, C: gl.constexpr):
    """Return a step's `Tokens`, and fetch them into L2."""
    FORMAT: gl.constexpr = C.second if LIST else C.first
    keys = ptx.vote_ballot(is_valid(index, lists[LIST].tokens))
    index = ptx.shfl_idx(index, thread >> 1)
    page = tl.umulhi(index.to(gl.uint32) << 1, divisors[LIST][0].to(gl.uint32)) >> divisors[LIST][1].to(gl.uint32)
    codes, scales = slot_addresses(caches[LIST], index, page, ALIGN)
    share = _share(thread)
    for offset in gl.static_range(0, 256 if FORMAT == FP4 else 512, 256):
        prefetch_line(codes + 64 * share + offset, _own_bit(keys, thread))
    prefetch_line(gl.where((FORMAT == V4) & (share > 1), codes + 544, scales), _own_bit(keys, thread))
    codes += share * (16 if FORMAT == FP4 else 32)
    scales += 2 * share if FORMAT == FP4 else share if FORMAT == FP8 else share >> 1
    return Tokens(codes.to(gl.int64), scales.to(gl.int64), keys)


@jit
def _load_half(old, codes, scales, valid, thread, HALF: gl.constexpr, FORMAT: gl.constexpr):
    """Return the codes of two quarters, and then their scales. Registers that FP4 does not need keep their values."""
    words, factors = (), ()
    for quarter in gl.static_range(2 * HALF, 2 * HALF + 2):
        if FORMAT == FP4:
            words += _load_words(codes, 64 * quarter, valid, ".v4.b32", 4) + old[len(words) + 4 : len(words) + 8]
            factors += _load_words(scales, 8 * quarter, valid, ".u16", 1)
        elif FORMAT == V4 and quarter == 3:  # 16 channels of the last scaled tile, and 16 of the one in bf16
            words += _load_words(codes - 16 * _share(thread), 384, valid, ".v4.b32", 4)
            for i in gl.static_range(2):
                words += _load_words(codes, V4_SCALED + 16 * i, valid, ".v4.b32", 4)
            factors += _load_words(scales - (_share(thread) >> 1), 6, valid, ".u8", 1)
        else:
            for i in gl.static_range(2):
                words += _load_words(codes, 128 * quarter + 16 * i, valid, ".v4.b32", 4)
            factors += _load_words(scales, (4 if FORMAT == FP8 else 2) * quarter, valid, ".u8", 1)
    return words + factors


@jit
def _store_half(loaded, kv_count, thread, HALF: gl.constexpr, FORMAT: gl.constexpr):
    key, stage = (thread >> 5 << 3) + (thread >> 1 & 7), pipe.kv_half(kv_count, HALF)
    target = stage + (thread >> 4 & 1) * TILE_BYTES + ptx.swizzle_128b(key, 4 * (thread & 1))
    low, high = loaded[len(loaded) - 2], loaded[len(loaded) - 1]
    if FORMAT != FP4:
        scales = spread(convert_scales(low, high, FORMAT))
    for quarter in gl.static_range(2):
        words = loaded[8 * quarter : 8 * quarter + 8]
        if FORMAT == FP4:
            scales = spread(convert_scales(high if quarter else low, 0, FORMAT))
            for i in gl.static_range(2):
                chunks = fp4_in_order(words[2 * i], words[2 * i + 1], scales[i])
                for j in gl.static_range(2):
                    st_shared(target ^ 16 * (2 * i + j), 2 * quarter * TILE_BYTES, chunks[j])
        elif FORMAT == V4 and HALF + quarter == 2:
            for i in gl.static_range(2):
                place = stage + ptx.swizzle_128b(key, 2 * _share(thread) + i)
                st_shared(place, 2 * TILE_BYTES, fp8_in_order(words[2 * i], words[2 * i + 1], scales[1]))
                st_shared(place, 3 * TILE_BYTES, loaded[12 + 4 * i : 16 + 4 * i])
        else:
            for i in gl.static_range(4):
                chunk = fp8_in_order(words[2 * i], words[2 * i + 1], scales[quarter])
                st_shared(target ^ 16 * i, 2 * quarter * TILE_BYTES, chunk)


@jit
def _expand_half(loaded, in_first, kv_count, thread, HALF: gl.constexpr, C: gl.constexpr):
    pipe.wait_half(pipe.EMPTY, kv_count - 2, HALF)
    if C.first == C.second or in_first:
        _store_half(loaded, kv_count, thread, HALF, C.first)
    else:
        _store_half(loaded, kv_count, thread, HALF, C.second)


@jit
def _own_bit(keys, thread):
    return keys >> (thread >> 1 & 7) & 1 != 0


@jit
def _load_listed(old, tokens, in_first, other, thread, HALF: gl.constexpr, C: gl.constexpr):
    """Start loading a half, once the `other` has landed: ptxas counts all loads together, so a wait is for them all."""
    valid = _own_bit(tokens.keys, thread) & (ptx.fresh(other[len(other) - 1]) >= 0)  # no scale is negative
    if C.first == C.second or in_first:
        loaded = _load_half(old, tokens.codes, tokens.scales, valid, thread, HALF, C.first)
    else:
        loaded = _load_half(old, tokens.codes, tokens.scales, valid, thread, HALF, C.second)
    return loaded


@jit
def expand(q, lists, caches, divisors, params, C: gl.constexpr):
    thread, kv_count = ptx.thread_index() & 255, -1
    ahead = _first_step(pipe.first_row(params), gl.to_tensor(0), lists)
    index = _load_index(ahead, lists, thread)
    left, right = ptx.zeros(18, gl.int32), ptx.zeros(22 if C.first == V4 else 18, gl.int32)
    nowhere = gl.to_tensor(0).to(gl.int64)
    held, first, last, live = Tokens(nowhere, nowhere, gl.to_tensor(0)), False, False, True  # the step in `left`
    while tl.condition(live, disable_licm=True):
        next_first = in_first_list(ahead.lengths, ahead.step, TILE)
        if next_first:
            coming = _locate(index, lists, caches, divisors, thread, 0, C)
        else:
            coming = _locate(index, lists, caches, divisors, thread, 1, C)
        right = _load_listed(right, held, first, left, thread, 1, C)
        if kv_count >= 0:
            _expand_half(left, first, kv_count, thread, 0, C)
            step = pipe.step_address(kv_count)
            st_shared_u8(step + (thread >> 5), held.keys)
            ptx.st_shared_b32(step + 8, last.to(gl.int32))
            ptx.mbarrier_arrive(pipe.barrier_at(pipe.FULL, kv_count, 0))
        left = _load_listed(left, coming, next_first, right, thread, 0, C)
        live, last = ahead.row >= 0, _is_last(ahead)
        following = pipe.next_row(ahead.row, ahead.odd, params)
        if last:
            ahead = _first_step(following, ahead.odd ^ 1, lists)
            pipe.prefetch_q(q, following, ptx.fresh(thread), params)
        else:
            if (ahead.step == 1) & (following >= 0):
                prefetch_lists(lists, following, ptx.fresh(thread))
            ahead = Cursor(ahead.row, ahead.odd, ahead.step + 1, ahead.lengths)
        index = _load_index(ahead, lists, thread)
        if kv_count >= 0:
            _expand_half(right, first, kv_count, thread, 1, C)
            ptx.mbarrier_arrive(pipe.barrier_at(pipe.FULL, kv_count, 1))
        held, first, kv_count = coming, next_first, kv_count + 1
