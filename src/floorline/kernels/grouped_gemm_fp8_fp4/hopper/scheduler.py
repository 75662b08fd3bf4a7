# mypy: allow-untyped-defs
"""The warp that claims work from a counter, and finds its expert and rows in the offsets.

An expert's rows are cut into the fewest row tiles that hold them, of nearly equal heights. A row tile's columns are
handed out together, so skewed routing stays balanced, and SMs that run side by side share their operands in L2.
"""

from floorline.kernels.grouped_gemm_fp8_fp4.hopper.pipeline import source_rows
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.producer import copy_if_less
from floorline.kernels.grouped_gemm_fp8_fp4.tile_scheduler import group_rows
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, griddep_launch_dependents, griddep_wait, jit


@jit
def _row_tiles(rows, S: gl.constexpr):
    return ((rows + S.rows - 1).to(gl.uint32) // S.rows).to(gl.int32)


@jit
def _find_rows(params, row_tile, lane_start, lane_end, S: gl.constexpr):
    """Return a row tile's expert, first row and rows: first among the lanes' runs of experts, then within that run."""
    lane = ptx.thread_index() & 31
    owner = ptx.popc(ptx.vote_ballot(lane_end <= row_tile))
    start, rows = group_rows(params.offsets, owner * S.lane_experts + lane, params.experts, params.m)
    tiles = _row_tiles(rows, S)
    ends = ptx.shfl_idx(lane_start, owner) + ptx.prefix_sum(tiles)
    found = ptx.popc(ptx.vote_ballot(ends <= row_tile))
    start, rows, tiles = ptx.shfl_idx(start, found), ptx.shfl_idx(rows, found), ptx.shfl_idx(tiles, found)
    height = gl.cdiv(rows, 16 * gl.maximum(tiles, 1)) * 16
    skipped = (row_tile - ptx.shfl_idx(ends, found) + tiles) * height
    # Past the last tile no lane owns it. Offsets that are wild enough to overflow the sums end the work too.
    sound = (owner < 32) & (found < 32) & (skipped >= 0) & (skipped < rows)
    return owner * S.lane_experts + found, start + skipped, gl.where(sound, gl.minimum(rows - skipped, height), 0)


@jit
def _publish(params, item, count, lane_start, lane_end, S: gl.constexpr):
    """Hand the other warps the work of this number. Return whether there is any."""
    lane, tiles = ptx.thread_index() & 31, gl.cdiv(params.n, S.segment_rows)
    spans = gl.cdiv(tiles, params.span)
    expert, first_row, rows = _find_rows(params, item // spans, lane_start, lane_end, S)
    rows = ptx.opaque(rows)
    for first in range(0, rows, 32):
        row, wanted, target = first_row + first + lane, first + lane < rows, source_rows(count, S) + 4 * (first + lane)
        if S.gated:
            ptx.st_shared_b32(target, -1, ~wanted)
            copy_if_less(target, params.row_tokens + row, first + lane, rows, 4)
        else:
            ptx.st_shared_b32(target, gl.where(wanted, row, -1))
    ptx.cp_async_commit()
    ptx.cp_async_wait()
    first_tile = item % spans * params.span
    fields = (expert, first_row, rows, first_tile, gl.minimum(first_tile + params.span, tiles))
    for i in gl.static_range(len(fields)):
        ptx.st_shared_b32(ptx.shared_base() + S.work + 4 * i, fields[i], lane == 0)
    ptx.mbarrier_arrive(ptx.shared_base() + S.work_full)
    return rows > 0


@jit
def schedule(params, S: gl.constexpr):
    if (
        S.gated
    ):  # the kernel just before wrote the offsets. The next reads them at once, so it may start only after this
        griddep_wait()
    griddep_launch_dependents()
    lane, own_tiles = ptx.thread_index() & 31, 0
    for i in gl.static_range(S.lane_experts):
        own_tiles += _row_tiles(group_rows(params.offsets, lane * S.lane_experts + i, params.experts, params.m)[1], S)
    lane_end = ptx.prefix_sum(own_tiles)
    item, count, programs = gl.program_id(0), 0, gl.num_programs(0)
    if S.equal_rounds:  # a last round of a few CTAs would leave memory idle, while two thirds of them keep it busy
        items = gl.maximum(ptx.shfl_idx(lane_end, 31) * gl.cdiv(gl.cdiv(params.n, S.segment_rows), params.span), 1)
        programs = gl.cdiv(items, gl.cdiv(items, programs))
        item = gl.where(item < programs, item, items)
    more = True
    while more:
        more = _publish(params, item, count, lane_end - own_tiles, lane_end, S)
        griddep_wait()  # for the counter. And even with no work, this kernel must not end before the one before
        if more:
            ptx.mbarrier_wait(ptx.shared_base() + S.work_empty, count & 1)
            item = programs + ptx.shfl_idx(ptx.atom_increment(params.counter, lane == 0), 0)
        count += 1
