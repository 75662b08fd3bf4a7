"""The constants that the Gluon GEMM is compiled for, and the map of its shared memory."""

import itertools
from typing import NamedTuple

from floorline.kernels.grouped_gemm_fp8_fp4.plan import CONSUMER_COLUMNS, WEIGHT_GROUP, Plan, Problem, heights
from floorline.kernels.planning import ceil_div

BOX_K = 64  # activations lie in boxes of this depth, which in bf16 is the 128 bytes of wgmma's swizzle
SCALE_STEPS = 4  # scales arrive this many steps at a time. A step at a time cost 2 to 4% at K = 5120


class Config(NamedTuple):
    k: int
    groups: int  # of 32, in K
    steps: int
    heights: int  # has bit i set if there is a mainloop for 8 i rows
    rows: int
    columns: int
    depth: int
    k_blocks: int  # of 32, in a step
    stages: int
    consumer_warps: int
    lane_experts: int  # that each lane of the scheduler looks after
    gated: bool  # gather the activations, and store SwiGLU's result as the next GEMM's
    segments: int  # of an expert's rows that a tile draws on: 2 if all the gate rows come before the up rows
    segment_rows: int  # of a tile
    listed_rows: int
    box_bytes: int
    stage_weights: int  # where in a stage they start, after the activations
    stage_bytes: int
    scale_pitch: int  # bytes. A row has a spare word, since its scales may start anywhere in their first
    scale_slots: int
    prefetch: int
    tma: bool
    tma_rows: int
    skip: int
    sync_rows: int
    producer_registers: int
    # Where the parts of shared memory start. The stages come first.
    scales: int
    sources: int
    work: int
    full: int
    empty: int
    work_full: int
    work_empty: int
    smem_bytes: int


TUNE = {}


def configure(problem: Problem, plan: Plan, gated: bool, segments: int) -> Config:
    k_blocks, steps = plan.depth // WEIGHT_GROUP, ceil_div(problem.k, plan.depth)
    listed_rows, scale_pitch = ceil_div(plan.rows, 32) * 32, 4 * (k_blocks + 1)
    stage_bytes = (4 * plan.rows + plan.columns) * plan.depth // 2
    # A loader is under six steps ahead, and if a tile has a whole block of scales, so has every two blocks in a row.
    scale_slots = plan.stages if steps <= SCALE_STEPS or plan.stages > 6 else min(plan.stages, 3)
    buffers = (plan.stages * stage_bytes, scale_slots * plan.columns * scale_pitch, 2 * 4 * listed_rows, 32)
    starts = itertools.accumulate((*buffers, 8 * plan.stages, 8 * plan.stages, 8, 8))
    return Config(
        k=problem.k,
        groups=problem.k // WEIGHT_GROUP,
        steps=steps,
        heights=sum(1 << height // 8 for height in heights(plan)),
        rows=plan.rows,
        columns=plan.columns,
        depth=plan.depth,
        k_blocks=k_blocks,
        stages=plan.stages,
        consumer_warps=4 * plan.columns // CONSUMER_COLUMNS,
        lane_experts=16 if problem.experts <= 512 else 32,
        gated=gated,
        segments=segments,
        segment_rows=plan.columns // segments,
        listed_rows=listed_rows,
        box_bytes=2 * BOX_K * plan.rows,
        stage_weights=2 * plan.rows * plan.depth,
        stage_bytes=stage_bytes,
        scale_pitch=scale_pitch,
        scale_slots=scale_slots,
        tma=TUNE.get("tma", True),
        tma_rows=32 if TUNE.get("atma", True) and plan.rows >= 64 and not gated else 0,
        skip=TUNE.get("skip", 0),
        sync_rows=TUNE.get("sync", 16),
        prefetch=TUNE.get("prefetch", 256),
        producer_registers=56 if plan.columns == CONSUMER_COLUMNS else 40,
        **dict(zip(Config._fields[Config._fields.index("scales") :], starts, strict=True)),
    )
