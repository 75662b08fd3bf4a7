# mypy: allow-untyped-defs
"""The merge of the streaming kernel's split tiles. It learns a tile's rows from the header that the producer wrote."""

import triton
import triton.language as tl

from floorline.kernels.attention.arguments import VARYING
from floorline.kernels.parts.softmax import within_range
from floorline.kernels.parts.split_kv import merge_partials


@triton.jit(do_not_specialize=VARYING)
def attention_streaming_merge_kernel(
    output, o_b, o_h, o_t, lse, lse_b, lse_h, lse_t, lse_unit, workspace, table_words, num_splits,
    BLOCK_M: tl.constexpr, PACK: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Merge the partial results of ROWS rows of one tile."""
    tile, row, channel = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    headers = workspace.to(tl.pointer_type(tl.int32)) + table_words // 4 * 4  # shows the 16-byte alignment
    partials, header = (headers + 4 * tl.num_programs(0)).to(tl.pointer_type(tl.float32)), headers + 4 * tile
    tl.extra.cuda.gdc_wait()
    batch, head = tl.load(header).to(tl.int64), tl.load(header + 1).to(tl.int64) + row % PACK
    token = tl.load(header + 2).to(tl.int64) + row // PACK
    valid = token < tl.load(header + 3)
    # Rows that no split wrote are read too, and dropped, so that these loads need not wait for the header.
    count = tl.num_programs(0) * num_splits
    acc, row_lse = merge_partials(partials, tile * num_splits, num_splits, count, row, row < BLOCK_M, BLOCK_M, WIDTH)
    acc = within_range(acc, output.dtype.element_ty)
    starts = output + batch * o_b + head * o_h + token * o_t
    tl.store(starts[:, None] + channel[None, :], acc, valid[:, None] & (channel < SIZE)[None, :])
    if lse is not None:
        value = (row_lse.row_max + row_lse.log_sum) * lse_unit
        tl.store(lse + batch * lse_b + head * lse_h + token * lse_t, value, valid)
