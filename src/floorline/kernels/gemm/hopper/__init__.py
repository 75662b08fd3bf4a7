"""`gemm` on SM90: a kernel that streams the weights for a few tokens, and one of tiles for more."""

from floorline.kernels.gemm.hopper import cluster
from floorline.kernels.gemm.matrices import matrices
from floorline.kernels.gemm.plan import Args, Plan, Problem
from floorline.kernels.parts import gemv_mma
from floorline.kernels.parts.projection import Projection
from floorline.kernels.runtime.launch import Launch


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    if not problem.length or not problem.n:
        return []
    A, B, bias, residual, C = operands = matrices(args)
    if plan.kernel == "cluster":
        return [cluster.launch(problem, plan, operands)]
    product = Projection(A, (B,), C, (bias,), residual=residual, constant_weights=args.constant_weights)
    return [gemv_mma.launch(product, plan.rows, plan.warps)]
