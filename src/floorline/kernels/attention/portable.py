# mypy: allow-untyped-defs
"""FlashAttention-2's forward pass in plain Triton, for any layout, and the split-KV merge that every kernel uses."""

import math
from collections.abc import Callable

import triton
import triton.language as tl

from floorline.kernels.attention import arguments, tile_scheduler
from floorline.kernels.attention.plan import Args, Plan, Problem, padded, table_words, tiling
from floorline.kernels.attention.tile_scheduler import Schedule, decode_tile, kv_limit
from floorline.kernels.parts.softmax import LOG2_E, finalize, update_max, within_range
from floorline.kernels.parts.split_kv import merge_partials, store_partial
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.tensor_meta import TensorMeta

TABLE_BLOCK = 1024


@triton.jit
def _pointers(base, stride_b, stride_h, stride_t, batch, head, token, BLOCK_D: tl.constexpr):
    base += batch.to(tl.int64) * stride_b + head.to(tl.int64) * stride_h
    return base + token.to(tl.int64)[:, None] * stride_t + tl.arange(0, BLOCK_D)[None, :]


@triton.jit
def _select_source(in_prefix, prefix, p_b, p_h, p_t, new, n_b, n_h, n_t):
    """Return the base and strides of the prefix or of the new tokens."""
    if prefix is None:
        return new, n_b, n_h, n_t
    else:
        base = tl.where(in_prefix, prefix, new)
        return base, tl.where(in_prefix, p_b, n_b), tl.where(in_prefix, p_h, n_h), tl.where(in_prefix, p_t, n_t)


@triton.jit
def _store_output(
    acc, row_lse, output, o_b, o_h, o_t, lse, lse_b, lse_h, lse_t, lse_unit, batch, head, row, valid, D: tl.constexpr
):
    BLOCK_D: tl.constexpr = acc.shape[1]
    mask = valid[:, None] & (tl.arange(0, BLOCK_D) < D)[None, :]
    acc = within_range(acc, output.dtype.element_ty)
    tl.store(_pointers(output, o_b, o_h, o_t, batch, head, row, BLOCK_D), acc, mask)
    if lse is not None:
        lse += batch.to(tl.int64) * lse_b + head.to(tl.int64) * lse_h + row.to(tl.int64) * lse_t
        tl.store(lse, (row_lse.row_max + row_lse.log_sum) * lse_unit, valid)


@triton.jit
def _tanh(x):
    """Return tanh to a relative error of about 1e-6. Near 0 the quotient would cancel, and the series serves."""
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@triton.jit(do_not_specialize=arguments.VARYING)
def attention_kernel(
    q, q_b, q_h, q_t, k, k_b, k_h, k_t, v, v_b, v_h, v_t, k_prefix, kp_b, kp_h, kp_t, v_prefix, vp_b, vp_h, vp_t,
    sink, window, cap_scale, output, o_b, o_h, o_t, lse, lse_b, lse_h, lse_t, lse_unit, workspace, table_words,
    cu_seqlens, cu_seqlens_k, key_valid, valid_b,
    tiles_per_head, whole_tiles, num_splits, num_items, heads, group, q_len, kv_len, prefix_len, num_seqs, scale,
    MASK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, V_DIM: tl.constexpr, BLOCK_DV: tl.constexpr,
):  # fmt: skip
    item, table = tl.program_id(0), workspace.to(tl.pointer_type(tl.int32))
    sched = Schedule(
        tiles_per_head, whole_tiles, num_splits, num_items, heads, q_len, kv_len, prefix_len, num_seqs,
        table, cu_seqlens, cu_seqlens_k,
    )  # fmt: skip
    tile, split, tile_splits = tile_scheduler.decode_item(item, sched)
    m_block, batch, head = decode_tile(tile, tiles_per_head, heads)
    first_row, q_end, k_start, seq_kv_len = tile_scheduler.locate_tile(m_block, sched, BLOCK_M)
    if first_row >= q_end:
        return
    row, v_dim = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_DV)
    valid, dim_mask = row < q_end, (tl.arange(0, BLOCK_D) < HEAD_DIM)[None, :]
    q_tile = tl.load(_pointers(q, q_b, q_h, q_t, batch, head, row, BLOCK_D), valid[:, None] & dim_mask, 0)
    limits = kv_limit(row, q_end, seq_kv_len, sched, MASK) + 0 * row  # with no mask it is a scalar
    max_limit = kv_limit(first_row + BLOCK_M - 1, q_end, seq_kv_len, sched, MASK)
    first_key = tl.maximum(kv_limit(first_row, q_end, seq_kv_len, sched, MASK) - window, 0)
    n_first, n_end = tile_scheduler.block_range(first_key, max_limit, prefix_len, split, tile_splits, BLOCK_N)

    row_max, row_sum = tl.full([BLOCK_M], -math.inf, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_DV], tl.float32)
    for n_block in range(n_first, n_end):
        start, low, high = tile_scheduler.locate_block(n_block, prefix_len, seq_kv_len, BLOCK_N)
        key, in_prefix = start + tl.arange(0, BLOCK_N), start < prefix_len
        key_mask = (key >= tl.maximum(low, first_key)) & (key < high)
        if key_valid is not None:
            key_mask &= tl.load(key_valid + batch.to(tl.int64) * valid_b + k_start + key, key_mask, 0) != 0
        token = key + tl.where(in_prefix, 0, k_start - prefix_len)
        source = _select_source(in_prefix, k_prefix, kp_b, kp_h, kp_t, k, k_b, k_h, k_t)
        k_tile = tl.load(_pointers(*source, batch, head // group, token, BLOCK_D), key_mask[:, None] & dim_mask, 0)
        scores = tl.dot(q_tile, k_tile.T)
        if cap_scale is not None:
            scores = _tanh(scores * cap_scale)
        behind = limits[:, None] - key[None, :]
        scores = tl.where(key_mask[None, :] & (behind > 0) & (behind <= window), scores * scale, -math.inf)
        row_max, shift, alpha = update_max(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - shift[:, None])
        source = _select_source(in_prefix, v_prefix, vp_b, vp_h, vp_t, v, v_b, v_h, v_t)
        v_mask = key_mask[:, None] & (v_dim < V_DIM)[None, :]
        v_tile = tl.load(_pointers(*source, batch, head // group, token, BLOCK_DV), v_mask, 0)
        acc = tl.dot(probs.to(v_tile.dtype), v_tile, acc * alpha[:, None])
        row_sum = row_sum * alpha + tl.sum(probs, 1)

    if sink is not None:  # the first split has it
        sink = tl.where(split == 0, tl.load(sink + head).to(tl.float32) * LOG2_E, -math.inf)
    row_lse, inv_sum = finalize(row_max, row_sum, sink)
    acc *= inv_sum[:, None]
    if item < whole_tiles:
        targets = (output, o_b, o_h, o_t, lse, lse_b, lse_h, lse_t, lse_unit)
        _store_output(acc, row_lse, *targets, batch, head, row, valid, V_DIM)
    else:
        partials = workspace.to(tl.pointer_type(tl.float32)) + table_words // 4 * 4  # shows the 16-byte alignment
        index, count = item - whole_tiles, num_items - whole_tiles
        store_partial(partials, index, count, acc, row_lse, tl.arange(0, BLOCK_M), v_dim, valid, BLOCK_M)


@triton.jit(do_not_specialize=arguments.VARYING)
def attention_merge_kernel(
    output, o_b, o_h, o_t, lse, lse_b, lse_h, lse_t, lse_unit, workspace, table_words,
    tiles_per_head, whole_tiles, num_splits, heads, q_len,
    BLOCK_M: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Merge the partial results of ROWS rows of one split tile."""
    tile, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    m_block, batch, head = decode_tile(whole_tiles + tile, tiles_per_head, heads)
    first_row = m_block * BLOCK_M
    partials, valid = workspace.to(tl.pointer_type(tl.float32)) + table_words // 4 * 4, first_row + row < q_len
    if PDL:
        tl.extra.cuda.gdc_wait()
    first, count = tile * num_splits, tl.num_programs(0) * num_splits
    acc, row_lse = merge_partials(partials, first, num_splits, count, row, valid, BLOCK_M, BLOCK_D)
    targets = (output, o_b, o_h, o_t, lse, lse_b, lse_h, lse_t, lse_unit)
    _store_output(acc, row_lse, *targets, batch, head, first_row + row, valid, HEAD_DIM)


def table_launch(problem: Problem, plan: Plan, workspace: TensorMeta, image_ids: TensorMeta | None = None) -> Launch:
    grid = (ceil_div(problem.length, TABLE_BLOCK) if image_ids else 1, 1, 1)
    values = (
        workspace,
        image_ids,
        problem.length,
        problem.keys,
        plan.programs,
        TABLE_BLOCK,
        plan.kernel == "streaming",
    )
    return Launch(tile_scheduler.attention_table_kernel, grid, values, {"num_warps": 8 if image_ids else 1})


def _attention_launch(problem: Problem, plan: Plan, args: Args) -> Launch:
    work, inputs = tiling(problem, plan), (args.q, args.k, args.v, args.k_prefix, args.v_prefix)
    values = (
        *(value for meta in inputs for value in arguments.with_strides(meta)),
        *arguments.option_arguments(problem, args),
        *(*arguments.with_strides(args.output), *arguments.lse_arguments(args)),
        *(arguments.workspace_argument(problem, plan, args.workspace, args.output), table_words(problem, plan)),
        *(args.cu_seqlens, args.cu_seqlens_k or args.cu_seqlens),
        *(args.key_valid, args.key_valid.strides[0] if args.key_valid else 0),
        *(work.tiles_per_head, work.whole_tiles, work.num_splits, work.num_items, problem.heads, problem.group),
        *(problem.length, problem.keys, args.k_prefix.shape[1] if args.k_prefix else 0, problem.batch),
        *(arguments.scale_log2(problem, args), tile_scheduler.MASKS[problem.mask], plan.rows, plan.keys),
        *(problem.head_size, padded(problem.head_size), problem.v_size, padded(problem.v_size)),
    )
    options = {"num_warps": 4 if max(problem.head_size, problem.v_size) <= 128 else 8, "num_stages": plan.stages}
    return Launch(attention_kernel, (work.num_items, 1, 1), values, options)


def _merge_launch(problem: Problem, plan: Plan, args: Args) -> Launch:
    work, block_d, pdl = tiling(problem, plan), padded(problem.v_size), plan.implementation == "hopper"
    rows = min(plan.rows, 1024 // block_d)
    values = (
        *(*arguments.with_strides(args.output), *arguments.lse_arguments(args), args.workspace),
        *(table_words(problem, plan), work.tiles_per_head, work.whole_tiles, work.num_splits, problem.heads),
        *(problem.length, plan.rows, problem.v_size, block_d, rows, pdl),
    )
    grid = (work.tiles - work.whole_tiles, ceil_div(min(plan.rows, problem.length), rows), 1)
    return Launch(attention_merge_kernel, grid, values, {"launch_pdl": True} if pdl else {})


def launches(problem: Problem, plan: Plan, args: Args, main: Callable[..., Launch] = _attention_launch) -> list[Launch]:
    """Return the main kernel's launch, after the table's and before the merge's where the call needs those."""
    if 0 in args.q.shape:
        return []
    table = [table_launch(problem, plan, args.workspace, args.image_ids)] if table_words(problem, plan) else []
    merge = [_merge_launch(problem, plan, args)] if tiling(problem, plan).num_partials else []
    return [*table, main(problem, plan, args), *merge]
