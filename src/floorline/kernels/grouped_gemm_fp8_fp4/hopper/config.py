"""The constants that the Gluon GEMM is compiled for, and the map of its shared memory."""

import itertools
from typing import Any, NamedTuple

from floorline.kernels.grouped_gemm_fp8_fp4.plan import CONSUMER_COLUMNS, WEIGHT_GROUP, Plan, heights
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.compat import compiles_slowly

BOX_K = 64  # activations lie in boxes of this depth, which in bf16 is the 128 bytes of wgmma's swizzle
BOX_ROWS = 32  # of a TMA load of activations
SLAB = 64  # rows in a TMA load of weights
SCALE_STEPS = 4  # scales arrive this many steps at a time, in as many slots as stages. Singly they cost 2 to 4%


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
    gathers: bool  # the activations come by `cp.async`, not by TMA
    prefetch: int  # bytes of a row of weights that are brought into L2 together, or 0
    equal_rounds: bool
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


def configure(k: int, experts: int, plan: Plan, gated: bool, segments: int) -> Config:
    k_blocks, steps = plan.depth // WEIGHT_GROUP, ceil_div(k, plan.depth)
    listed_rows, scale_pitch = ceil_div(plan.rows, 32) * 32, 4 * (k_blocks + 1)
    stage_bytes = (4 * plan.rows + plan.columns) * plan.depth // 2
    buffers = (plan.stages * stage_bytes, plan.stages * plan.columns * scale_pitch, 2 * 4 * listed_rows, 32)
    starts = itertools.accumulate((*buffers, 8 * plan.stages, 8 * plan.stages, 8, 8))
    places: dict[str, Any] = dict(zip(Config._fields[Config._fields.index("scales") :], starts, strict=True))
    return Config(
        k=k,
        groups=k // WEIGHT_GROUP,
        steps=steps,
        heights=sum(1 << height // 8 for height in heights(plan, compiles_slowly())),
        rows=plan.rows,
        columns=plan.columns,
        depth=plan.depth,
        k_blocks=k_blocks,
        stages=plan.stages,
        consumer_warps=4 * plan.columns // CONSUMER_COLUMNS,
        lane_experts=16 if experts <= 512 else 32,
        gated=gated,
        segments=segments,
        segment_rows=plan.columns // segments,
        listed_rows=listed_rows,
        box_bytes=2 * BOX_K * plan.rows,
        stage_weights=2 * plan.rows * plan.depth,
        stage_bytes=stage_bytes,
        scale_pitch=scale_pitch,
        gathers=gated or plan.rows <= BOX_ROWS,
        prefetch=256 if plan.rows <= 64 and k >= 1024 else 0,  # it costs the tallest tiles up to 3%
        equal_rounds=plan.columns == CONSUMER_COLUMNS,
        producer_registers=56 if plan.columns == CONSUMER_COLUMNS else 40,
        **places,
    )
