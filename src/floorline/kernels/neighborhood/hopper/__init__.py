"""The Gluon kernels: `mma` for windows up to three frames deep, and `wgmma` for deeper ones."""

import torch

from floorline.kernels.neighborhood.arguments import kernel_arguments
from floorline.kernels.neighborhood.hopper.mma import neighborhood_mma_kernel
from floorline.kernels.neighborhood.hopper.wgmma import neighborhood_wgmma_kernel
from floorline.kernels.neighborhood.plan import Args, Plan, Problem, Sizes, schedule, sizes, tile_count
from floorline.kernels.runtime.early_inlining import inline_early
from floorline.kernels.runtime.gluon import gl
from floorline.kernels.runtime.launch import Launch

PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}

inline_early(neighborhood_mma_kernel)


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    constants = Sizes._make(map(gl.constexpr, sizes(problem, plan, PTX_TYPES[args.q.dtype])))
    tiles = schedule(problem, plan)
    grid = (tiles.one_shot_ctas + plan.programs if tile_count(problem, plan) else 0, 1, 1)
    arguments = (*kernel_arguments(args, 1), *tiles, constants)
    if plan.kernel == "mma":
        return [Launch(neighborhood_mma_kernel, grid, arguments, {"num_warps": plan.warps, "maxnreg": 168})]
    return [Launch(neighborhood_wgmma_kernel, grid, arguments, {"num_warps": plan.warps + 4, "maxnreg": 128})]
