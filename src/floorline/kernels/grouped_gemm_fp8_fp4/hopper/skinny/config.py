"""The constants that the skinny GEMM is compiled for, and the map of its shared memory."""

from typing import NamedTuple

from floorline.kernels.grouped_gemm_fp8_fp4.plan import SKINNY_WARPS, WEIGHT_GROUP, Plan, split_k
from floorline.kernels.planning import ceil_div

SHARED_BYTES = {1: 226 * 1024 - 256, 2: 112 * 1024}  # for the stages and the sums, by the CTAs of an SM


class Config(NamedTuple):
    n: int  # rows of weights in an expert
    groups: int  # of 32, in K
    activation_group: int
    rows: int  # of a tile
    warps: int
    splits: int  # warps that share 16 rows of weights, each with a part of K
    chunks: int  # of 128, in a warp's part
    columns: int  # rows of weights in a stage
    blocks: int  # stages that an expert's weights fill
    programs: int
    rounds: int  # of 32, in the experts
    stages: int
    stage_scales: int  # where in a stage they start, after the codes
    stage_bytes: int
    slot_bytes: int  # of the sums of one stage
    sum_slots: int  # one more than the stages, since a stage is refilled while its sums are read
    # Where the parts of shared memory start. The stages come first.
    sums: int
    full: int
    smem_bytes: int


def configure(experts: int, n: int, k: int, group: int, plan: Plan) -> Config:
    groups, split = k // WEIGHT_GROUP, split_k(k)
    splits, columns = split.warps, 16 * SKINNY_WARPS // split.warps
    stage_bytes = ceil_div(17 * columns * groups, 128) * 128
    slot_bytes = SKINNY_WARPS * plan.rows * 64
    stages = min(plan.stages, (SHARED_BYTES[split.ctas] - slot_bytes) // (stage_bytes + slot_bytes * (splits > 1)))
    sum_slots = stages + 1 if splits > 1 else 1
    sums, sums_bytes = stages * stage_bytes, sum_slots * slot_bytes
    return Config(
        n=n,
        groups=groups,
        activation_group=group,
        rows=plan.rows,
        warps=SKINNY_WARPS,
        splits=splits,
        chunks=split.chunks,
        columns=columns,
        blocks=ceil_div(n, columns),
        programs=plan.programs,
        rounds=ceil_div(experts, 32),
        stages=stages,
        stage_scales=16 * columns * groups,
        stage_bytes=stage_bytes,
        slot_bytes=slot_bytes,
        sum_slots=sum_slots,
        sums=sums,
        full=sums + sums_bytes,
        smem_bytes=sums + sums_bytes + 256,  # a line for the barriers, and the one that `allocate_shared` clears
    )
