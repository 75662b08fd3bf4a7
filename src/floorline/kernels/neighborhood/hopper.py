"""Launching the two Gluon kernels."""

from typing import Any

from floorline.kernels.neighborhood.geometry import arguments
from floorline.kernels.neighborhood.march import neighborhood_march_kernel
from floorline.kernels.neighborhood.plan import Plan, Problem, Sizes, cut_count, run_count, sizes
from floorline.kernels.neighborhood.relay import neighborhood_relay_kernel
from floorline.kernels.runtime.gluon import gl
from floorline.kernels.runtime.launch import Launch


def launch(problem: Problem, plan: Plan, t: Any) -> Launch:
    given, runs = (*arguments(t, 8), cut_count(problem, plan)), run_count(problem, plan)
    constants = Sizes._make(map(gl.constexpr, sizes(problem.window, plan)))
    if plan.kernel == "march":
        return Launch(neighborhood_march_kernel, (runs, 1, 1), (*given, constants), {"num_warps": plan.warps})
    options = {"num_warps": plan.warps, "maxnreg": 128}
    return Launch(neighborhood_relay_kernel, (min(runs, plan.programs), 1, 1), (*given, runs, constants), options)
