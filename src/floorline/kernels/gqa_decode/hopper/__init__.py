"""The two Gluon kernels: `direct` for a few hundred keys, and `streaming` for all else."""

from floorline.kernels.gqa_decode.addressing import arguments, sharing_arguments, split_merge
from floorline.kernels.gqa_decode.hopper.direct import gqa_direct_kernel
from floorline.kernels.gqa_decode.hopper.streaming import gqa_stream_kernel
from floorline.kernels.gqa_decode.plan import Args, Plan, Problem, grid, split_count, suits_direct
from floorline.kernels.parts.split_kv_pdl import pdl_merge_launch
from floorline.kernels.runtime.launch import Launch


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    common, num_splits = arguments(problem, plan, args), split_count(problem, plan)
    # Left to itself, ptxas delays loads to save registers. Given all 255, it spills in the INT8 kernel.
    options = {"num_warps": plan.warps, "maxnreg": 248, "launch_pdl": True}
    if plan.stages == 1 and suits_direct(problem):
        channels = min(plan.channels, problem.head_size)
        programs = (*grid(problem, plan)[:2], problem.head_size // channels)
        attend = Launch(gqa_direct_kernel, programs, (*common, channels), options)
    else:
        own = (max(2, plan.stages), *sharing_arguments(problem, plan))
        attend = Launch(gqa_stream_kernel, grid(problem, plan), (*common, *own), options)
    return [attend, pdl_merge_launch(split_merge(problem, args, num_splits))] if num_splits > 1 else [attend]
