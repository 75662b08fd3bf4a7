"""The fused GEMVs on SM90, in the kernel that `gemm` uses for a few tokens."""

from floorline.kernels.fused_gemv.plan import Plan, Problem, RmsnormArgs, SwigluArgs
from floorline.kernels.fused_gemv.portable import projection
from floorline.kernels.parts import gemv_mma
from floorline.kernels.runtime.launch import Launch


def launches(problem: Problem, plan: Plan, args: RmsnormArgs | SwigluArgs) -> list[Launch]:
    return [gemv_mma.launch(projection(args), plan.tokens, plan.warps)]
