"""The launches of the streaming kernel, for `attention`, `block_causal_attention` and `gqa_prefill` alike."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from floorline.kernels.attention import portable
from floorline.kernels.attention.arguments import NO_WINDOW, as_bthd, with_strides, workspace_argument
from floorline.kernels.attention.hopper import config
from floorline.kernels.attention.hopper.config import BARRIER_BYTES, Config, Pipe
from floorline.kernels.attention.hopper.merge import attention_streaming_merge_kernel
from floorline.kernels.attention.hopper.scheduler import divisor_arguments
from floorline.kernels.attention.hopper.streaming import attention_streaming_kernel
from floorline.kernels.attention.plan import (
    TILE_BYTES,
    Plan,
    Problem,
    is_sloped,
    is_uneven,
    padded,
    stored_width,
    table_words,
    tiling,
)
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.gluon import tma_descriptor
from floorline.kernels.runtime.launch import Launch, constant_argument
from floorline.kernels.runtime.tensor_meta import TensorMeta
from floorline.kernels.runtime.untraced import untraced

SECTION_BYTES = 16 * 2**20  # of keys and values. Each half of L2 keeps its own copy, so 25 MB is all that it holds
MEAN_REGISTERS = {64: 232, 128: 168, 192: 128}  # of a CTA's threads, by its rows


@dataclass(slots=True)
class Call:
    """The tensors and options of a call, as the kernel takes them."""

    q: TensorMeta
    k: TensorMeta
    v: TensorMeta
    output: TensorMeta
    lse: tuple[Any, ...]  # the tensor or None, its batch, head and token strides, and its unit
    workspace: TensorMeta
    scale: float
    sink: TensorMeta | None
    window: int
    cap_scale: float | None
    cu_seqlens: TensorMeta | None
    kv_len: int  # as `scheduler.Schedule` has it
    cu_seqlens_k: TensorMeta | None = None
    key_valid: TensorMeta | None = None
    image_ids: TensorMeta | None = None
    k_prefix: TensorMeta | None = None
    v_prefix: TensorMeta | None = None
    seq_lens: TensorMeta | None = None
    page_table: TensorMeta | None = None  # or `kv_indices`
    kv_indptr: TensorMeta | None = None
    first_key: TensorMeta | None = None
    cache: str = "half"
    scales: tuple[Any, ...] = (None,) * 8  # K's and then V's, each with its strides by page, block and head
    scale_block: int = 0
    dropped: TensorMeta | None = None


class _Kind(NamedTuple):
    """All that `Config` takes from a call, so that calls of any length share one."""

    dtype: str
    head_size: int
    v_size: int
    page_size: int
    cache: str
    scale_block: int
    block_causal: bool
    has_window: bool
    has_lse: bool
    has_dropped: bool


def _kind(problem: Problem, call: Call) -> _Kind:
    return _Kind(
        "bf16" if call.q.dtype == torch.bfloat16 else "f16",
        *(problem.head_size, problem.v_size, call.k.shape[1] if call.page_table else 0, call.cache, call.scale_block),
        *(problem.mask == "images", call.window < NO_WINDOW, call.lse[0] is not None, call.dropped is not None),
    )


def _box_keys(plan: Plan, kind: _Kind) -> int:
    """Return the keys of a TMA box, or 0 to gather. TMA is slow on rows that end within a sector of 32 bytes."""
    keys = math.gcd(plan.keys, kind.page_size, 16 if kind.page_size and kind.has_window else 128)
    return keys if keys >= 16 and kind.cache == "half" and kind.head_size % 16 == kind.v_size % 16 == 0 else 0


def _warp_keys(plan: Plan, kind: _Kind, row_bytes: int) -> int:
    """Share a gathered block of 80 keys among all four warps, if that is whole steps of 512 bytes a chunk."""
    gathered = kind.cache == "half" and not _box_keys(plan, kind)
    return 20 if gathered and plan.keys == 80 and row_bytes == 128 else 32


def _consumer_registers(plan: Plan, kind: _Kind) -> int:
    """Leave the producer what the consumers can spare. ptxas puts the operands of wgmmas from register 24 up."""
    if plan.rows == 64:
        return MEAN_REGISTERS[64]
    least = 8 * ceil_div(24 + kind.v_size // 2 + 3 * plan.keys // 4 + 8, 8)
    return max(least, 144 if plan.rows == 192 else 216 if kind.cache == "half" else 192)


@functools.cache
def _config(plan: Plan, kind: _Kind) -> Config:
    q_row, v_row = 2 * stored_width(kind.head_size), 2 * stored_width(kind.v_size)
    row_bytes, box_keys = math.gcd(q_row, v_row, 128), _box_keys(plan, kind)
    # An lse needs the sums of the probs before they are rounded. TMA would overwrite ones in a chunk that it loads.
    summed_by_pv = not kind.has_lse and kind.cache == "half" and max(q_row, v_row) <= 256
    summed_by_pv = summed_by_pv and (2 * kind.v_size == v_row or not box_keys)
    v_stage = plan.keys * (v_row + row_bytes if summed_by_pv and 2 * kind.v_size == v_row else v_row)
    q_stages = min(4, (TILE_BYTES - plan.stages * (plan.keys * q_row + v_stage)) // (plan.rows * q_row))
    pipes: list[Pipe] = []
    start = BARRIER_BYTES
    for stage_bytes, row, stages in (
        (plan.rows * q_row, q_row, q_stages),
        (plan.keys * q_row, q_row, plan.stages),
        (v_stage, v_row, plan.stages),
    ):
        pipes.append(Pipe(start, stage_bytes, row // row_bytes, stages, 64 * len(pipes), 64 * len(pipes) + 32))
        start += stages * stage_bytes
    return Config(
        dtype=kind.dtype,
        head_size=kind.head_size,
        v_size=kind.v_size,
        rows=plan.rows,
        keys=plan.keys,
        pack=plan.pack,
        row_bytes=row_bytes,
        box_keys=box_keys,
        warp_keys=_warp_keys(plan, kind, row_bytes),
        page_size=kind.page_size,
        alignment=plan.keys // 4 if kind.cache == "int8" else box_keys if kind.page_size and box_keys else 1,
        cache=kind.cache,
        scale_block=kind.scale_block,
        has_dropped=kind.has_dropped,
        block_causal=kind.block_causal,
        staged=q_stages > 1 and v_row <= q_row,
        summed_by_pv=summed_by_pv,
        partial_width=padded(kind.v_size),
        consumer_registers=_consumer_registers(plan, kind),
        q=pipes[0],
        k=pipes[1],
        v=pipes[2],
        smem_bytes=start + 128,
    )


@constant_argument
def _config_argument(plan: Plan, kind: _Kind) -> Config:
    return config.as_constexpr(_config(plan, kind))


def _descriptor(meta: TensorMeta | None, tokens: int, heads: int, C: Config) -> Any:
    """Describe a tensor as [batch or page, token, head, channel], in boxes of one chunk of channels."""
    if not (meta and tokens):
        return None
    return tma_descriptor(meta.viewed(*as_bthd(meta)), 1, tokens, heads, C.row_bytes // 2)


@untraced
def _largest_divisor(units: int, most: int) -> int:
    return next(count for count in range(most, 0, -1) if units % count == 0)


def _section(problem: Problem, plan: Plan) -> int:
    """Return how many packs of heads have keys and values that stay in L2 together."""
    keys = min(problem.keys, 2 * ceil_div(problem.keys, problem.batch)) if problem.packed else problem.keys
    keys = min(keys, 4 * problem.window or keys)
    kv_heads = max(1, SECTION_BYTES // (2 * keys * (problem.head_size + problem.v_size)))
    units = problem.heads // plan.pack * (1 if problem.packed else problem.batch)
    if not plan.dynamic:  # waves that run forth and back even out only within a section
        shared = 8 * units <= plan.programs  # a wave would still share each key among 8 tiles
        if is_uneven(problem) or (shared and is_sloped(problem) and tiling(problem, plan).tiles > plan.programs):
            return units
    most = min(units, kv_heads * problem.group // plan.pack, 2**12)
    return _largest_divisor(units, most)


def streaming_launches(problem: Problem, plan: Plan, call: Call) -> list[Launch]:
    if 0 in call.q.shape:
        return []
    kind = _kind(problem, call)
    C, work, words = _config(plan, kind), tiling(problem, plan), table_words(problem, plan)
    workspace = workspace_argument(problem, plan, call.workspace, call.output)
    outputs, split_tiles = (*with_strides(call.output), *call.lse, workspace, words), work.tiles - work.whole_tiles
    prefix_len, table = call.k_prefix.shape[1] if call.k_prefix else 0, call.page_table
    divisors = (
        work.num_splits,
        _section(problem, plan),
        work.tiles_per_head,
        problem.heads // plan.pack,
        problem.group,
    )
    values = (
        _descriptor(call.q, 64 // plan.pack, plan.pack, C),
        _descriptor(call.output, 16 // plan.pack, plan.pack, C),
        *[_descriptor(meta, C.box_keys, 1, C) for meta in (call.k, call.v, call.k_prefix, call.v_prefix)],
        *outputs,
        *[value for divisor in divisors for value in divisor_arguments(divisor)],
        *(words + 4 * split_tiles, words + 4 * split_tiles + work.num_partials * plan.rows * C.partial_width),
        *(work.whole_tiles if split_tiles else 0, split_tiles, problem.length, call.kv_len, prefix_len, problem.batch),
        *(int(problem.mask == "causal"), int(plan.dynamic), call.scale, call.sink, call.window, call.cap_scale),
        *(*with_strides(call.k), *with_strides(call.v), *with_strides(call.k_prefix), *with_strides(call.v_prefix)),
        *(call.cu_seqlens, call.cu_seqlens_k, call.key_valid, call.key_valid.strides[0] if call.key_valid else None),
        *(call.seq_lens, table, call.kv_indptr, table.strides[0] if table else None, call.k.shape[0], call.first_key),
        *(*call.scales, call.dropped, _config_argument(plan, kind)),
    )
    grid = (plan.programs if plan.dynamic else min(plan.programs, work.num_items), 1, 1)
    options = {"num_warps": 4, "launch_pdl": True, "maxnreg": MEAN_REGISTERS[plan.rows]}
    launches = [portable.table_launch(problem, plan, workspace, call.image_ids)] if words else []
    launches.append(Launch(attention_streaming_kernel, grid, values, options))
    if split_tiles:
        rows = min(64, 1024 // C.partial_width)
        values = (*outputs, work.num_splits, plan.rows, plan.pack, problem.v_size, C.partial_width, rows)
        grid = (split_tiles, ceil_div(min(plan.rows, problem.length * plan.pack), rows), 1)
        launches.append(Launch(attention_streaming_merge_kernel, grid, values, {"launch_pdl": True}))
    return launches
