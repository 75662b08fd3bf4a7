# mypy: allow-untyped-defs
"""What the two Gluon kernels share. In both, each warp takes keys of its own, and the warps merge only at the end."""

from typing import Any, NamedTuple

from floorline.kernels.gqa_decode.addressing import load_sink, store_tile, tile_coords
from floorline.kernels.gqa_decode.balance import merge_if_last
from floorline.kernels.parts import ptx
from floorline.kernels.parts.softmax import finalize, update_max
from floorline.kernels.parts.split_kv_pdl import finalize_approx
from floorline.kernels.runtime.gluon import barrier, gl, griddep_launch_dependents, griddep_wait, jit


class KVPair(NamedTuple):
    k: Any
    v: Any


@jit
def follow_earlier_kernels():
    """Wait for the kernel before, which may write any input, and then let the next one start."""
    griddep_wait()
    griddep_launch_dependents()


@jit
def _unsigned(x):
    """Make `x` unsigned, since a wide product of 32-bit numbers is then one instruction, and else up to three."""
    return x.to(gl.uint64 if x.dtype.primitive_bitwidth == 64 else gl.uint32)


@jit
def _in_bytes(stride, BYTES: gl.constexpr):
    """Scale a stride to bytes. Twice a 32-bit stride still fits when unsigned, and four times may not."""
    return _unsigned(stride).to(gl.uint64) * BYTES if BYTES > 2 else _unsigned(stride) * BYTES


@jit
def cache_view(start, page_stride, token_stride, sequence, word, TYPE: gl.constexpr, PAGE: gl.constexpr):
    """Return for `pointers_at` a pointer to each `word` of the first token, as TYPE, and the two strides in bytes."""
    BYTES: gl.constexpr = start.dtype.element_ty.primitive_bitwidth // 8
    if not PAGE:
        start += sequence * page_stride
    return start.to(gl.pointer_type(TYPE)) + word, _in_bytes(page_stride, BYTES), _in_bytes(token_stride, BYTES)


@jit
def pointers_at(view, page, offset, PAGE: gl.constexpr):
    """Return pointers to the words of token `offset` of each `page`. They mean nothing for a page that is not valid."""
    base, page_stride, token_stride = view
    address = base.to(gl.pointer_type(gl.int8))
    if PAGE:
        address += _unsigned(page).to(gl.uint64) * page_stride
    if PAGE != 1:
        address += _unsigned(offset).to(gl.uint64) * token_stride
    # After 3.6, Triton forgets in the casts that a thread's words are contiguous.
    VECTOR: gl.constexpr = base.type.layout.size_per_thread[-1]
    BYTES: gl.constexpr = VECTOR * base.dtype.element_ty.primitive_bitwidth // 8
    if len(base.shape) == 3:
        return gl.max_contiguous(gl.multiple_of(address.to(base.dtype), [1, 1, BYTES]), [1, 1, VECTOR])
    else:
        return gl.max_contiguous(gl.multiple_of(address.to(base.dtype), [1, 1, 1, BYTES]), [1, 1, 1, VECTOR])


@jit
def prefetch_page_table(page_table, entry, capacity):
    """Load each `entry` of `kv_indices` into L1, and return a negative number for it.

    Where a sequence's page numbers start is known only after a trip to memory. Reading at a guess meanwhile saves up to
    0.5 us; a prefetch instruction saves nothing. A load whose value is unused would be dropped, so the results serve as
    the pages of keys out of range.
    """
    return gl.load(page_table + entry.to(gl.uint32), entry.to(gl.uint32) < capacity, -1) | -(2**31)


@jit
def guess_entries(sequence, mean_pages, key):
    """Return for each `key` of a step an entry of `kv_indices`, one a sector around where the sequence should start."""
    SECTORS: gl.constexpr = min(key.numel, 128)
    return gl.maximum(sequence.to(gl.int32) * mean_pages - (8 * SECTORS - key.numel) // 2, 0) + key % SECTORS * 8


@jit
def prefetch_beside_lengths(page_table, mean_pages, capacity, batch, cohort):
    """Load `kv_indices` around where a balanced program's sequence should start, and return 0.

    The choice of a piece must depend on that 0, or ptxas moves the load below it, and it waits for the lengths.
    """
    sequence = gl.program_id(2) * cohort + gl.program_id(1)
    entry = gl.maximum(sequence * mean_pages - 448, 0) + ptx.thread_index() % 128 * 8  # a sector each
    return ptx.redux_min(prefetch_page_table(page_table, entry, capacity).to(gl.int32)) & gl.minimum(batch, 0)


@jit
def merge_warps(acc, row_max, row_sum):
    """Reduce `acc` [warps, rows, channels], `row_max` and `row_sum` over the warps, through shared memory."""
    WARPS: gl.constexpr = acc.shape[0]
    PER_ROW: gl.constexpr = max(1, WARPS // acc.shape[1])  # warps
    VECTOR: gl.constexpr = max(1, min(4, acc.shape[2] // 32 // PER_ROW))
    REDUCE: gl.constexpr = gl.BlockedLayout([WARPS, 1, VECTOR], [1, 1, 32], [1, WARPS // PER_ROW, PER_ROW], [2, 1, 0])
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 1 if acc.shape[1] == 4 else 2, 4, [2, 1, 0])
    acc_smem = gl.allocate_shared_memory(gl.float32, acc.shape, SWIZZLED, acc)
    max_smem = gl.allocate_shared_memory(gl.float32, row_max.shape, gl.SwizzledSharedLayout(1, 1, 1, [0, 1]), row_max)
    sum_smem = gl.allocate_shared_memory(gl.float32, row_max.shape, gl.SwizzledSharedLayout(1, 1, 1, [0, 1]), row_sum)
    barrier()
    warp_max = max_smem.load(gl.SliceLayout(2, REDUCE))
    row_max = gl.max(warp_max, 0)
    _, shift, _ = update_max(row_max, row_max)
    alpha = gl.exp2(warp_max - shift[None, :])
    acc = gl.sum(acc_smem.load(REDUCE) * alpha[:, :, None], 0)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    row_sum = gl.sum(sum_smem.load(gl.SliceLayout(2, REDUCE)) * alpha, 0)
    return acc, gl.convert_layout(row_max, BY_ROW), gl.convert_layout(row_sum, BY_ROW)


@jit
def epilogue(
    acc, row_max, row_sum, sequence, piece, channel, sink, output, o_b, lse, lse_stride, workspace,
    ROWS: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr, SIZE: gl.constexpr,
    LSE_UNIT: gl.constexpr,
):  # fmt: skip
    """Normalise and store what `merge_warps` gives. `piece` is None unless the call is balanced."""
    row = gl.arange(0, acc.shape[0], row_sum.type.layout)
    if sink is None:
        row_lse, factor = finalize_approx(row_max, row_sum)
    else:
        split = gl.program_id(1) if piece is None else piece.index
        row_lse, factor = finalize(row_max, row_sum, load_sink(sink, row, split, ROWS, KV_HEADS, GROUP, TOKENS))
    result = acc * factor[:, None]
    # The usual case comes first, so that its instructions are fetched without a jump over the merge.
    if piece is None or piece.count == 1:
        store_tile(
            result, row_lse, sequence, row, channel, output, o_b, lse, lse_stride, workspace if piece is None else None,
            ROWS, KV_HEADS, GROUP, TOKENS, SIZE, LSE_UNIT,
        )  # fmt: skip
    else:
        UNROLL: gl.constexpr = max(2, min(16, 2048 * gl.num_warps() // acc.numel))  # 64 registers of partials
        _, _, token, _ = tile_coords(row, ROWS, KV_HEADS, GROUP, TOKENS)
        done, result, row_lse = merge_if_last(workspace, piece, result, row_lse, row, channel, token < TOKENS, UNROLL)
        if done:
            store_tile(
                result, row_lse, sequence, row, channel, output, o_b, lse, lse_stride, None,
                ROWS, KV_HEADS, GROUP, TOKENS, SIZE, LSE_UNIT,
            )  # fmt: skip
