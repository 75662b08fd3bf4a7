# mypy: allow-untyped-defs
"""The skinny GEMM alone, or a kernel that widens the activations to bf16 and the tiled GEMM, which starts beside it."""

from floorline.kernels.grouped_gemm_fp8_fp4.hopper.fp4 import activation_factor, to_operand
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.gemm import Lines, Tensors, gemm_launch, grouped_stream_kernel
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.skinny.kernel import skinny_launch
from floorline.kernels.grouped_gemm_fp8_fp4.plan import LINE, Args, Plan, Problem
from floorline.kernels.grouped_gemm_fp8_fp4.tile_scheduler import surely_owned
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.early_inlining import inline_early
from floorline.kernels.runtime.gluon import gl, griddep_launch_dependents, jit
from floorline.kernels.runtime.launch import Launch

LINE_BYTES = gl.constexpr(LINE)
ROWS, DEPTH = gl.constexpr(8), gl.constexpr(256)  # of a program that widens

inline_early(grouped_stream_kernel)


@jit
def _coordinates(K, LAYOUT: gl.constexpr):
    row = gl.program_id(0) // gl.cdiv(K, DEPTH) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    k = gl.program_id(0) % gl.cdiv(K, DEPTH) * DEPTH + gl.arange(0, DEPTH, gl.SliceLayout(0, LAYOUT))
    return row.to(gl.int64)[:, None], k[None, :]


@jit(do_not_specialize=["offsets", "counter_line", "M", "experts", "N", "out_stride"])
def grouped_widen_kernel(
    a,
    a_scale,
    workspace,
    offsets,
    out,
    counter_line,
    M,
    experts,
    N,
    K,
    a_stride,
    scale_stride,
    out_stride,
    GROUP: gl.constexpr,
):
    """Widen the activations, and zero the output wherever a row may have no expert. The GEMM stores only after this."""
    griddep_launch_dependents()
    row, k = _coordinates(K, gl.BlockedLayout([1, 16], [2, 16], [4, 1], [1, 0]))
    codes = gl.load(a + row * a_stride + k, (row < M) & (k < K))
    exponents = gl.load(a_scale + row * scale_stride + k // GROUP, (row < M) & (k < K))
    # Here the offsets load while the codes do. Further down, they would cost a second trip to memory.
    if not surely_owned(gl.program_id(0) // gl.cdiv(K, DEPTH) * ROWS, ROWS, offsets, experts, M):
        N, out_stride = N // 8 * 8, out_stride // 8 * 8  # shows the 16-byte alignment
        for i in range(gl.cdiv(N, K)):
            gl.store(out + row * out_stride + (i * K + k), 0.0, (row < M) & (k < K) & (i * K + k < N))
    factors = activation_factor(exponents.to(gl.int32))
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0])
    values = gl.convert_layout(to_operand(codes.to(gl.float32) * factors), STORED)
    row, k = _coordinates(K, STORED)
    gl.store(workspace.to(gl.pointer_type(gl.bfloat16)) + row * K + k, values, (row < M) & (k < K))
    if gl.program_id(0) == 0:
        gl.store((workspace + counter_line.to(gl.int64) * LINE_BYTES).to(gl.pointer_type(gl.int32)), 0)


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    if not problem.length:
        return []
    if plan.skinny:
        return [skinny_launch(problem, plan, args)]
    tensors = (args.a, args.a_scale, args.workspace, args.offsets, args.out)
    strides = (args.a.strides[0], args.a_scale.strides[0], args.out.strides[0])
    lines = Lines(a=0, counter=ceil_div(2 * problem.length * problem.k, LINE))
    widen = (*tensors, lines.counter, problem.length, problem.experts, problem.n, problem.k, *strides, problem.group)
    grid = (ceil_div(problem.length, ROWS.value) * ceil_div(problem.k, DEPTH.value), 1, 1)
    operands = Tensors(args.w, args.w_scale, None, args.offsets, args.out, args.workspace)
    return [
        Launch(grouped_widen_kernel, grid, widen, {"num_warps": 4}),
        gemm_launch(problem, plan, operands, lines, args.out.strides[0]),
    ]
