# mypy: allow-untyped-defs, disable-error-code="assignment,misc,var-annotated"
"""The skinny GEMM: activations stay in registers, and whole rows of weights stream past them.

An item is one tile of rows times one block of 16 or more rows of weights, and a CTA has an equal run of the items. A
block's codes are contiguous, and so are its scales, so bulk copies bring both whatever K is. A team of warps splits the
K of 16 rows, and leaves its sums in shared memory for one warp to add in a fixed order. The warps take turns at adding
and at refilling, and only those whose turn it is wait for the rest.

    barrier        arrives                                  waits
    full[stage]    the copies                               every warp
    named[stage]   every warp, when it has stored its sums  the warps that add them, and the one that refills the stage
"""

from typing import Any, NamedTuple

from floorline.kernels.grouped_gemm_fp8_fp4.hopper import fp4
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.skinny.activations import load_group, to_operands
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.skinny.config import Config, configure
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.skinny.tiles import clear_unowned_rows, find_tile, index_tiles
from floorline.kernels.grouped_gemm_fp8_fp4.plan import SKINNY_WARPS, Args, Plan, Problem, split_k
from floorline.kernels.parts import ptx
from floorline.kernels.parts.ptx_gemm import allocate_shared
from floorline.kernels.runtime.gluon import gl, jit
from floorline.kernels.runtime.launch import Launch, constant_argument

FIRST_NAMED_BARRIER = gl.constexpr(8)  # of 16, so there can be eight stages
# The operands are the barrier, the groups in a block, and the target and source of its scales and of its codes.
_COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
_LOAD = gl.constexpr(
    "{.reg .pred p; .reg .b32 size; elect.sync _|p, -1; @!p bra skip;"  # predicated, each copy becomes a loop
    "mul.lo.s32 size, $2, 17; mbarrier.arrive.expect_tx.shared.b64 _, [$1], size; shl.b32 size, $2, 4;"
    f"{_COPY} [$3], [$4], $2, [$1]; {_COPY} [$5], [$6], size, [$1]; skip: }} // $0"
)


class Params(NamedTuple):
    a: Any
    a_scale: Any
    w: Any
    w_scale: Any
    offsets: Any
    out: Any
    m: Any
    experts: Any
    a_stride: Any
    scale_stride: Any
    out_stride: Any


class Run(NamedTuple):
    """A CTA's items."""

    first: Any
    end: Any
    index: Any  # for `find_tile`


@jit
def _divmod(x, DIVISOR: gl.constexpr):
    return (x.to(gl.uint32) // DIVISOR).to(gl.int32), (x.to(gl.uint32) % DIVISOR).to(gl.int32)


@jit
def _load_item(params, run, item, known, expert, S: gl.constexpr):
    """Start loading an item's weights, if the CTA has that item. `expert` is that of the tile `known`."""
    if item < run.end:
        tile, block = _divmod(item, S.blocks)
        if tile != known:
            expert = find_tile(params, run.index, tile, S).expert
        stage = _divmod(item - run.first, S.stages)[1]
        groups = gl.minimum(S.n - block * S.columns, S.columns) * S.groups
        target, operands = ptx.shared_base() + stage * S.stage_bytes, (ptx.shared_base() + S.full + 8 * stage, groups)
        first = (expert * S.n + block * S.columns).to(gl.int64) * S.groups
        operands += (target + S.stage_scales, params.w_scale.to(gl.int64) + first)
        operands += (target, params.w.to(gl.int64) + 16 * first)
        gl.inline_asm_elementwise(_LOAD, "=r,r,r,r,l,r,l", operands, gl.int32, False, 1)


@jit
def _start_stages(params, run, expert, FIRST: gl.constexpr, END: gl.constexpr, S: gl.constexpr):
    """One warp loads them all, so that they arrive in order."""
    if ptx.warp_index() == 0:
        for item in range(run.first + FIRST, gl.minimum(run.first + END, run.end)):
            _load_item(params, run, item, _divmod(run.first, S.blocks)[0], expert, S)


@jit
def _own_row(team):
    """Return the first of two neighbours among a block's rows, which are a thread's rows g and g + 8 of A."""
    return (8 * team + (ptx.thread_index() >> 2 & 7)) * 2


@jit
def _ld_shared_u8(address):
    return gl.inline_asm_elementwise("ld.shared.u8 $0, [$1];", "=r,r", [address], gl.int32, False, 1)


@jit
def _multiply(stage, first_group, b, warp, S: gl.constexpr):
    """Return a thread's four sums for one stage."""
    row = _own_row(_divmod(warp, S.splits)[0])
    base, codes, scales = ptx.shared_base() + stage * S.stage_bytes, (), ()
    for chunk in gl.static_range(S.chunks):
        group = first_group + 4 * chunk
        if 4 * chunk + 4 > S.groups:  # what lies past the row might be NaN
            group = gl.minimum(group, S.groups - 1)
        for i in gl.static_range(2):
            place = (row + i) * S.groups + group
            scales += (_ld_shared_u8(base + S.stage_scales + place),)
            codes += (ptx.ld_shared_v4(base + 16 * place),)
    acc = (gl.to_tensor(0.0),) * 4
    for chunk in gl.static_range(S.chunks):
        factors = fp4.to_factors(scales[2 * chunk] + (scales[2 * chunk + 1] << 16))
        for word in gl.static_range(4):
            a0 = fp4.dequantize(codes[2 * chunk][word], factors, 0)
            a1 = fp4.dequantize(codes[2 * chunk + 1][word], factors, 1)
            acc = fp4.mma_k32(acc, a0, a1, b[16 * chunk + 4 * word : 16 * chunk + 4 * word + 4])
    return acc


@jit
def _store_rows(params, sums, tile, block, team, S: gl.constexpr):
    """Add up the splits' sums for eight rows, of which a thread has two, and store them."""
    total = ()
    for split in gl.static_range(S.splits):
        words = ptx.ld_shared_v4(sums + (team * S.splits + split) * 512)
        values = ()
        for i in gl.static_range(4):
            value = words[i].to(gl.float32, bitcast=True)
            values += (total[i] + value if split else value,)
        total = values
    column = block * S.columns + _own_row(team)
    for i in gl.static_range(2):
        row = ptx.shfl_idx(tile.row, 2 * (ptx.thread_index() & 3) + i)
        target, wanted = params.out + row.to(gl.int64) * params.out_stride, (row >= 0) & (column < S.n)
        ptx.st_global(target + column, (ptx.cvt_bf16x2(total[i], total[i + 2]),), wanted)


@jit
def _run_tile(params, run, tile, first, end, S: gl.constexpr):
    """Do the items from `first` up to `end`, which are all of this tile."""
    lane, warp = ptx.thread_index() & 31, ptx.warp_index()
    # A ragged last part of K slides back over the one before it, so that only the activations need a mask.
    own_start = (warp & S.splits - 1) * (4 * S.chunks)
    first_group = gl.maximum(gl.minimum(own_start, S.groups - 4 * S.chunks), 0) + (lane & 3)
    row, loaded = ptx.shfl_idx(tile.row, lane >> 2), ()
    for chunk in gl.static_range(S.chunks):
        group = first_group + 4 * chunk
        loaded += (load_group(params, row, group, (row >= 0) & (group >= own_start) & (group < S.groups), S),)
    if first == run.first:  # only now, or the activations would queue behind all the stages
        _start_stages(params, run, tile.expert, 1, S.stages, S)
    b = ()
    for chunk in gl.static_range(S.chunks):
        b += to_operands(loaded[chunk])
    number = _divmod(first, S.blocks)[0]
    TEAMS: gl.constexpr = S.warps // S.splits
    for item in range(first, end):
        block, duty = item - number * S.blocks, warp + item * (1 if S.splits == 1 else TEAMS) & S.warps - 1
        team = warp if S.splits == 1 else duty
        turn, stage = _divmod(item - run.first, S.stages)
        ptx.mbarrier_wait(ptx.shared_base() + S.full + 8 * stage, turn & 1)
        acc = _multiply(stage, first_group, b, warp, S)
        sums = ptx.shared_base() + S.sums + _divmod(item, S.sum_slots)[1] * S.slot_bytes + 16 * lane
        ptx.st_shared_v4(sums + warp * 512, acc, True)
        if (duty == S.warps - 1) | ((S.splits > 1) & (team < TEAMS)):
            ptx.named_barrier_sync(FIRST_NAMED_BARRIER + stage, 32 * S.warps)
        else:
            ptx.named_barrier_arrive(FIRST_NAMED_BARRIER + stage, 32 * S.warps)
        if duty == S.warps - 1:
            _load_item(params, run, item + S.stages, number, tile.expert, S)
        if team < TEAMS:
            _store_rows(params, sums, tile, block, team, S)


@jit(do_not_specialize=["a_scale", "offsets", "m", "experts", "a_stride", "scale_stride", "out_stride"])
def grouped_skinny_kernel(
    a, a_scale, w, w_scale, offsets, out, m, experts, a_stride, scale_stride, out_stride, S: gl.constexpr
):
    smem = allocate_shared(S.smem_bytes)
    params = Params(a, a_scale, w, w_scale, offsets, out, m, experts, a_stride, scale_stride, out_stride)
    if ((ptx.thread_index() & 31) == 0) & ((ptx.thread_index() >> 5) < S.stages):
        ptx.mbarrier_init(ptx.shared_base() + S.full + 8 * (ptx.thread_index() >> 5), 1)
    ptx.fence_proxy_async()
    tiles, index = index_tiles(params, S)
    ptx.sync_cta()
    share, rest = _divmod(gl.minimum(gl.maximum(tiles, 0), 2**30 // S.blocks) * S.blocks, S.programs)
    program = gl.program_id(0)
    first = program * share + gl.minimum(program, rest)
    run = Run(first, first + share + (program < rest).to(gl.int32), index)
    while first < run.end:
        number = _divmod(first, S.blocks)[0]
        tile, end = find_tile(params, index, number, S), gl.minimum((number + 1) * S.blocks, run.end)
        if first == run.first:
            _start_stages(params, run, tile.expert, 0, 1, S)
        _run_tile(params, run, tile, first, end, S)
        first = end
    clear_unowned_rows(params, S)
    smem._keep_alive()


@constant_argument
def _config_argument(experts: int, n: int, k: int, group: int, plan: Plan) -> Config:
    return Config._make(map(gl.constexpr, configure(experts, n, k, group, plan)))


def skinny_launch(problem: Problem, plan: Plan, args: Args) -> Launch:
    tensors = (args.a, args.a_scale, args.w, args.w_scale, args.offsets, args.out)
    strides = (args.a.strides[0], args.a_scale.strides[0], args.out.strides[0])
    config = _config_argument(problem.experts, problem.n, problem.k, problem.group, plan)
    arguments = (*tensors, problem.length, problem.experts, *strides, config)
    options = {"num_warps": SKINNY_WARPS, "maxnreg": 128 if split_k(problem.k).ctas == 2 else 255}
    return Launch(grouped_skinny_kernel, (plan.programs, 1, 1), arguments, options)
