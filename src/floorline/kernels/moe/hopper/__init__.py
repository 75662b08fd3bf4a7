"""The layer on Hopper. Each kernel starts while the one before it runs, and loads its weights meanwhile."""

from floorline.kernels.moe.hopper import direct, sorted_rows
from floorline.kernels.moe.plan import Args, Plan, Problem
from floorline.kernels.runtime.launch import Launch


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    return (direct if plan.direct else sorted_rows).launches(problem, plan, args) if problem.length else []
