"""The peers, NATTEN and flex_attention. Each is prepared for one shape, and then takes any q, k and v of that shape."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as symbolic_shapes

from floorline.kernels.neighborhood.plan import Triple

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
TILE = 64  # tokens in a block of flex_attention's mask


def natten(q: Tensor, k: Tensor, v: Tensor, window: Triple, scale: float | None) -> Attend:
    """Run NATTEN's Hopper kernel, with whichever of its tiles is fastest on this shape."""
    from natten import get_configs_for_cutlass_hopper_fna, na3d

    def milliseconds(attend: Attend) -> float:
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        attend(q, k, v)
        before.record()
        attend(q, k, v)
        after.record()
        after.synchronize()
        return before.elapsed_time(after)

    attend = functools.partial(na3d, kernel_size=window, scale=scale, backend="hopper-fna")
    settings = [
        functools.partial(attend, q_tile_shape=q_tile, kv_tile_shape=kv_tile, kernel_schedule=schedule)
        for (q_tile, kv_tile), schedule in get_configs_for_cutlass_hopper_fna(q, k, v)
    ]
    if not settings:
        raise RuntimeError("NATTEN has no Hopper kernel for these inputs on this GPU")
    return min(settings, key=milliseconds)


def _key_tiles(length: int, window: int, q_side: int, k_side: int) -> list[range]:
    """List, along one axis, the key tiles that each query tile meets. Their lattice starts where the windows do."""

    def tile(query: int, offset: int) -> int:
        return (min(max(query - window // 2, 0), length - window) + offset + window // 2 % k_side) // k_side

    return [range(tile(first, 0), tile(first + q_side - 1, window - 1) + 1) for first in range(0, length, q_side)]


def _best_tiles(grid: tuple[int, ...], window: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the boxes of queries and of keys that make the fewest pairs of blocks."""
    pairs = functools.cache(lambda *axis: sum(map(len, _key_tiles(*axis))))
    boxes = [box for box in itertools.product((1, 2, 4, 8, 16), repeat=3) if math.prod(box) == TILE]
    return min(itertools.product(boxes, boxes), key=lambda both: math.prod(map(pairs, grid, window, *both)))


def _tile_order(grid: tuple[int, ...], box: tuple[int, ...], shifts: list[int], device: torch.device) -> list[Tensor]:
    """Return the T, Y and X of each token in tile-major order, some of which lie outside the grid."""
    t, y, x = (
        torch.arange(-(-(length + shift) // side) * side, device=device).view(-1, side) - shift
        for length, side, shift in zip(grid, box, shifts, strict=True)
    )
    spread = (t[:, None, None, :, None, None], y[None, :, None, None, :, None], x[None, None, :, None, None, :])
    return list(torch.broadcast_tensors(*spread))


def _block_mask(grid: tuple[int, ...], window: tuple[int, ...], device: torch.device) -> tuple[Any, ...]:
    """Return the BlockMask, the queries' and the keys' tokens in tile order, and where each query went.

    It is built from a list of key tiles for each query tile, since a mask over all pairs is too large.
    """
    from torch.nn.attention.flex_attention import BlockMask

    q_box, k_box = _best_tiles(grid, window)
    queries = _tile_order(grid, q_box, [0, 0, 0], device)
    keys = _tile_order(grid, k_box, [size // 2 % side for size, side in zip(window, k_box, strict=True)], device)
    blocks = torch.zeros(1, 1, dtype=torch.int32, device=device)
    wanted = torch.ones(1, 1, dtype=torch.bool, device=device)
    for count, *axis in zip(keys[0].shape[:3], grid, window, q_box, k_box, strict=True):
        first, end = torch.tensor([(r.start, r.stop) for r in _key_tiles(*axis)], device=device).int().T[:, :, None]
        along = first + torch.arange(int((end - first).max()), device=device).int()
        blocks = (blocks[:, None, :, None] * count + along[:, None]).flatten(2).flatten(0, 1)
        wanted = (wanted[:, None, :, None] & (along < end)[:, None]).flatten(2).flatten(0, 1)
    blocks = blocks.where(wanted, 0).gather(1, wanted.byte().argsort(dim=1, descending=True, stable=True))

    # Three coordinates in one integer, each under a guard bit, so that two subtractions make all six comparisons.
    bits, kind = (10, torch.int32) if max(grid) < 2**9 else (21, torch.int64)
    guards = sum(1 << bits * field - 1 for field in (1, 2, 3))

    def packed(t: Any, y: Any, x: Any) -> Tensor:
        return (((t << bits) + y << bits) + x).flatten().to(kind, copy=True)

    starts = [(at - size // 2).clamp(0, n - size) for at, n, size in zip(queries, grid, window, strict=True)]
    low = packed(*starts) - guards
    high = packed(*(start + size - 1 for start, size in zip(starts, window, strict=True))) + guards
    place = packed(*(at.where((at >= 0) & (at < n), n) for at, n in zip(keys, grid, strict=True)))
    guard = torch.tensor(guards, dtype=kind, device=device)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (place[key] - low[query]) & (high[query] - place[key]) & guard == guard

    def tokens(coordinates: list[Tensor]) -> Tensor:
        t, y, x = (at.clamp(0, n - 1) for at, n in zip(coordinates, grid, strict=True))
        return ((t * grid[1] + y) * grid[2] + x).flatten()

    counts, blocks = wanted.sum(1).int()[None, None].clone(), blocks[None, None].clone()
    lengths = (len(low), len(place))
    mask = BlockMask.from_kv_blocks(
        counts, blocks, BLOCK_SIZE=TILE, mask_mod=visible, seq_lengths=lengths, compute_q_blocks=False
    )
    back = torch.arange(len(low), device=device).view(queries[0].shape).permute(0, 3, 1, 4, 2, 5)
    back = back.flatten(4).flatten(2, 3).flatten(0, 1)[: grid[0], : grid[1], : grid[2]]
    return mask, tokens(queries).clone(), tokens(keys).clone(), back.flatten().clone()


def _in_tile_order(q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Any, *orders: Tensor) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    q_order, kv_order, back = orders
    tiled = (each[:, order].transpose(1, 2) for each, order in ((q, q_order), (k, kv_order), (v, kv_order)))
    options: Any = {"BLOCK_M": TILE, "BLOCK_N": TILE, "IS_DIVISIBLE": True, "num_warps": 4, "num_stages": 3}
    out = flex_attention(*tiled, block_mask=mask, scale=scale, kernel_options=options)  # type: ignore[call-overload]
    return out.transpose(1, 2)[:, back]


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    """Compile once. The grid and the window are in tensors, so one graph serves every shape with as many heads."""
    return torch.compile(_in_tile_order, dynamic=True, fullgraph=True)


def flex(q: Tensor, k: Tensor, v: Tensor, window: Triple, scale: float | None) -> Attend:
    torch.cuda.empty_cache()  # or the mask would pin a cached block of several GB
    mask, *orders = _block_mask(q.shape[1:4], window, q.device)
    # As many heads at a time as keep its offsets within 32 bits.
    heads = q.shape[4]
    while heads > 1 and len(q) * max(map(len, orders)) * heads * q.shape[5] >= 2**31:
        heads = -(-heads // 2)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = ([part.detach() for part in each.flatten(1, 3).split(heads, 2)] for each in (q, k, v))
        outs = [_compiled()(*group, scale, mask, *orders) for group in zip(*parts, strict=True)]
        return (torch.cat(outs, 2) if len(outs) > 1 else outs[0]).reshape(q.shape)

    # Dynamo would tie together sizes that happen to be equal, and guard on what a view is of.
    with symbolic_shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        attend(q, k, v)
    return attend
