# mypy: allow-untyped-defs
"""Which tile a CTA of the cluster kernel takes next. Rows and columns are the accumulator's.

Tiles are counted through bands of tokens, and within a band by tokens first. So a wave shares its operands in L2, and
neighbouring SMs ask for the same weights at the same time, which the hardware fetches once.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from floorline.kernels.gemm.plan import Plan, Problem
from floorline.kernels.gemm.tiling import DEPTH, MIN_PART_COLUMNS, last_wave
from floorline.kernels.planning import ceil_div

BAND_TOKENS = 2048  # a wave then covers about as many features
PART_UNIT = 8  # columns
WORTH_CUTTING = 0.96  # of a part's width: a cut along the rows that saves less costs more than it saves
LAG = 2  # a warpgroup takes about as long to store its rows as to do this many steps alone


class Schedule(NamedTuple):
    """Each `by_` is the reciprocal, times 2^31, of the field before it."""

    rows: Any  # of the whole product
    columns: Any
    steps: Any  # along K
    tile_rows: Any
    tile_columns: Any
    stages: Any
    swapped: Any
    bursts: Any  # 1 to load two steps at a time
    lag: Any  # steps that the second warpgroup holds back, to do them while the first stores
    count: Any  # of whole tiles and parts
    whole: Any  # tiles that are not cut
    late: Any  # strips after those, each of one or more tiles side by side, whose columns are cut into parts
    by_late: Any
    late_columns: Any  # of a strip
    part_columns: Any
    band_tiles: Any
    by_band_tiles: Any
    height: Any  # of a band, in tiles of tokens
    by_height: Any
    last_band: Any
    last_height: Any
    by_last_height: Any


class Work(NamedTuple):
    row: Any  # the first to compute. A ragged tile is slid back, since TMA is slow to fill rows outside a tensor
    first_new_row: Any
    column: Any
    width: Any  # a multiple of 8, or 0


class _Tail(NamedTuple):
    """The last tiles, as strips that are cut into parts."""

    strips: int
    tiles: int  # of a strip
    parts: int
    part_columns: int


def _tail(n: int, plan: Plan, tiles: int, last_height: int) -> _Tail:
    """Cut the last wave so that it fills the SMs: tile by tile, or along the last band's rows if that is narrower.

    Tile by tile, a wave that is over half full cannot be cut at all. Along a row, six tiles can become nine.
    """
    programs = tiles if plan.splits > 1 else plan.programs
    late, part_columns = last_wave(tiles, programs, plan.columns)
    tail = _Tail(late, 1, ceil_div(plan.columns, part_columns), part_columns)
    span = ceil_div(late, last_height)
    if plan.swapped or not 0 < span <= ceil_div(n, plan.columns):
        return tail
    columns, parts = span * plan.columns - -n % plan.columns, span + (programs - late) // last_height
    width = max(ceil_div(columns, PART_UNIT * parts) * PART_UNIT, MIN_PART_COLUMNS)
    return _Tail(last_height, span, ceil_div(columns, width), width) if width < WORTH_CUTTING * part_columns else tail


def _shares_tokens(m: int, n: int, feature_tiles: int, splits: int) -> bool:
    """Tell whether the tokens are what comes from DRAM, for neighbours to share. Those of a split share nothing."""
    return splits == 1 and ((2 * n < m and feature_tiles <= 4) or n <= min(512, m * 2 // 3))


def _with_reciprocal(divisor: int) -> tuple[int, int]:
    return divisor, (2**31 - 1) // divisor


def schedule(problem: Problem, plan: Plan) -> Schedule:
    m, n, steps = problem.length, problem.n, ceil_div(problem.k, DEPTH)
    tokens, features = (plan.columns, plan.rows) if plan.swapped else (plan.rows, plan.columns)
    token_tiles, feature_tiles = ceil_div(m, tokens), ceil_div(n, features)
    tiles = token_tiles * feature_tiles
    height = ceil_div(token_tiles, max(1, round(m / BAND_TOKENS)))
    height = min(token_tiles, height + height % 2)  # even, so that a pair of SMs keeps to one tile of weights
    if shares_tokens := _shares_tokens(m, n, feature_tiles, plan.splits):
        height = 1
    last_band = (token_tiles + height // 2) // height - 1  # it takes in a rest of under half a band
    last_height = token_tiles - last_band * height
    tail = _tail(n, plan, tiles, last_height)
    whole = tiles - tail.strips * tail.tiles
    # With fewer steps than stages, the first warpgroup could end a second tile while the other still waits in one.
    lags = plan.rows > 64 and steps >= plan.stages * plan.splits
    # Small tiles over shared tokens wait for their steps, and not for DRAM.
    bursts = min(m, n) <= 256 and plan.stages > 3 and not (shares_tokens and tokens * features <= 64 * 64)
    return Schedule(
        *((n, m) if plan.swapped else (m, n)),
        *(steps, plan.rows, plan.columns, plan.stages, int(plan.swapped)),
        *(int(bursts), min(LAG, plan.stages - 1) if lags else 0),
        *(whole + tail.strips * tail.parts, whole, *_with_reciprocal(max(tail.strips, 1))),
        *(tail.tiles * plan.columns, tail.part_columns),
        *(*_with_reciprocal(height * feature_tiles), *_with_reciprocal(height)),
        *(last_band, *_with_reciprocal(last_height)),
    )


@triton.jit
def _divmod(a, b, by_b):
    """Divide by a reciprocal, which gives the quotient or one less. A real division holds up the first load."""
    quotient = tl.umulhi(a.to(tl.uint32) << 1, by_b.to(tl.uint32)).to(tl.int32)
    rest = a - quotient * b
    return tl.where(rest < b, quotient, quotient + 1), tl.where(rest < b, rest, rest - b)


@triton.jit
def work_at(index, s):
    part, late_tile = 0 * index, 0 * index
    if index >= s.whole:  # these branches keep a short call's divisions to one
        part, late_tile = _divmod(index - s.whole, s.late, s.by_late)
    band, within = 0 * index, tl.minimum(index, s.whole) + late_tile
    if s.last_band > 0:
        band = tl.minimum(_divmod(within, s.band_tiles, s.by_band_tiles)[0], s.last_band)
        within -= band * s.band_tiles
    is_last = band == s.last_band
    height, by_height = tl.where(is_last, s.last_height, s.height), tl.where(is_last, s.by_last_height, s.by_height)
    feature_tile, token_tile = _divmod(within, height, by_height)
    token_tile += band * s.height
    skipped = part * s.part_columns
    row = tl.where(s.swapped != 0, feature_tile, token_tile) * s.tile_rows
    column = tl.where(s.swapped != 0, token_tile, feature_tile) * s.tile_columns + skipped
    width = tl.minimum(tl.where(index < s.whole, s.tile_columns, s.part_columns), s.late_columns - skipped)
    width = tl.maximum(tl.minimum(width, (s.columns - column + 7) & -8), 0)
    first_row = tl.maximum(tl.minimum(row, s.rows - s.tile_rows), 0)
    return Work(first_row, row, column, width)
