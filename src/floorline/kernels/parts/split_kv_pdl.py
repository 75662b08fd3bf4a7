# mypy: allow-untyped-defs
"""The split-KV merge for SM90. Programmatic dependent launch starts it beside the splits, and it waits for them."""

from floorline.kernels.parts.softmax import Lse
from floorline.kernels.parts.split_kv import MERGE_VARYING, SplitMerge, reduce_splits, store_merged
from floorline.kernels.runtime.gluon import gl, griddep_launch_dependents, griddep_wait, jit
from floorline.kernels.runtime.launch import Launch


@jit
def finalize_approx(row_max, row_sum):
    """Do `softmax.finalize` without a sink, in 4 instructions for 40. `row_sum` is 0 or at least 1, never denormal."""
    row_sum = gl.where(row_sum == 0, 1.0, row_sum)
    logarithm = gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [row_sum], gl.float32, True, 1)
    factor = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [row_sum], gl.float32, True, 1)
    return Lse(row_max, logarithm), factor


@jit(do_not_specialize=MERGE_VARYING)
def merge_splits_pdl_kernel(
    workspace, output, lse, num_splits, o_b, lse_stride,
    QUERIES: gl.constexpr, SIZE: gl.constexpr, LSE_UNIT: gl.constexpr, SPLITS: gl.constexpr, CHANNELS: gl.constexpr,
):  # fmt: skip
    """Merge the splits. A first iteration touches no memory, and fetches the code and addresses while they run."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [128 // CHANNELS, CHANNELS // 4], [gl.num_warps(), 1], [1, 0])
    griddep_launch_dependents()
    split = gl.arange(0, SPLITS, gl.SliceLayout(1, LAYOUT))
    channel = gl.program_id(1) * CHANNELS + gl.arange(0, CHANNELS, gl.SliceLayout(0, LAYOUT))
    for iteration in range(gl.minimum(num_splits, 0), 2):  # from 0, but a constant would have it unrolled
        if iteration == 1:
            griddep_wait()
        acc, row_max, row_sum = reduce_splits(
            workspace, num_splits, split, (split < num_splits) & (iteration == 1), channel, SIZE
        )
        row_lse, factor = finalize_approx(row_max, row_sum)
        store_merged(
            acc * factor, row_lse, channel, iteration == 1, output, lse, o_b, lse_stride, QUERIES, SIZE, LSE_UNIT
        )


def pdl_merge_launch(merge: SplitMerge) -> Launch:
    return merge.launch(merge_splits_pdl_kernel, num_warps=max(1, merge.tile[0] // 32), launch_pdl=True, maxnreg=128)
