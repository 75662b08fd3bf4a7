"""The Gluon kernels: scoring, and a selection that programmatic dependent launch starts beside it."""

from floorline.kernels.qsa_index_topk.addressing import score_arguments, select_arguments
from floorline.kernels.qsa_index_topk.hopper.radix_select import qsa_radix_select_kernel
from floorline.kernels.qsa_index_topk.hopper.scores import qsa_stream_score_kernel
from floorline.kernels.qsa_index_topk.plan import Args, Plan, Problem, group_size, max_tile, programs_per_row
from floorline.kernels.runtime.launch import Launch


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    group, per_row = group_size(problem), programs_per_row(problem, plan)
    assert group
    score = (*score_arguments(problem, args), plan.keys, group, max_tile(group), plan.programs > 0)
    select = (*select_arguments(problem, args), group, max_tile(group))
    select_options = {"num_warps": 16, "maxnreg": 128, "launch_pdl": per_row > 0}
    return [
        Launch(qsa_stream_score_kernel, (problem.length * per_row, 1, 1), score, {"num_warps": 4, "maxnreg": 128}),
        Launch(qsa_radix_select_kernel, (problem.length, 1, 1), select, select_options),
    ]
