# mypy: allow-untyped-defs
"""Which queries and keys a work item of the streaming kernel covers. A whole warp runs each function.

A tile is some tokens of `pack` query heads, which share a KV head. Such a pack of heads, in one row of a batch, is a
unit. Units are taken a section at a time, whose keys stay in L2 meanwhile, and within a section late queries go first,
since under a mask they take longest. Packed sequences are taken one after another, each in that order.

A tile costs what its last query sees. So under a block-causal mask tiles are counted back from the last query, and the
first is the ragged one: whatever the images' sizes, no other tiling takes fewer blocks.

`split_tiles` tiles, from `whole_tiles` on, are `num_splits` items each.
"""

from typing import Any, NamedTuple

from floorline.kernels.parts import ptx
from floorline.kernels.parts.addressing import load_clamped
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.gluon import gl, jit

NO_DIAGONAL = gl.constexpr(2**30)


class Divisor(NamedTuple):
    """A division takes a lone warp 200 cycles, and a tile needs several, so the host gives each divisor's inverse."""

    value: Any
    inverse: Any


def divisor_arguments(value: int) -> tuple[int, int]:
    """Return a `Divisor`'s fields. The inverse has 32 bits, of which the top one is set, and goes as an int32."""
    return value, ceil_div(2 ** (31 + (value - 1).bit_length()), value) - 2**32


@jit
def quotient(x, divisor):
    """Divide a number that is not negative."""
    TEXT: gl.constexpr = (
        "{ .reg .b32 high, bits; mul.hi.u32 high, $1, $2; bfind.u32 bits, $3; add.u32 bits, bits, 1;"
        " shr.u32 $0, high, bits; }"
    )
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [2 * x, divisor.inverse, divisor.value - 1], gl.int32, True, 1)


@jit
def _divmod(x, divisor):
    whole = quotient(x, divisor)
    return whole, x - whole * divisor.value


@jit
def _ceil_div(x, BY: gl.constexpr):
    return ((x + (BY - 1)).to(gl.uint32) // BY).to(gl.int32)


class Schedule(NamedTuple):
    whole_tiles: Any
    split_tiles: Any
    num_splits: Divisor
    section: Divisor  # units; it divides their number
    m_blocks: Divisor  # tiles of a unit, unless the sequences are packed
    packs: Divisor  # units of a sequence
    group: Divisor  # query heads of a KV head
    q_len: Any  # of one sequence, or of all if they are packed
    kv_len: Any  # likewise, the prefix included; for a cache, the most that a sequence may have
    prefix_len: Any
    num_seqs: Any
    causal: Any
    window: Any
    dynamic: Any  # whether CTAs take their later items from `counter`
    counter: Any
    kv_limits: Any
    headers: Any  # of the split tiles, for the merge
    cu_seqlens: Any  # None unless the queries are packed
    cu_seqlens_k: Any  # None unless the keys are
    seq_lens: Any  # this and the rest are a cache's, as `gqa_prefill` takes them
    kv_indptr: Any
    table_stride: Any
    first_key: Any


class Sequence(NamedTuple):
    index: Any  # -1 for rows that none owns
    q_start: Any
    q_end: Any
    k_start: Any  # among packed keys, or in `kv_indices`
    first_key: Any  # no query sees an earlier one
    kv_len: Any


class Cursor(NamedTuple):
    """How far a CTA has come through packed sequences, which it reads 32 at a time."""

    sequence: Any
    tile: Any


class Tile(NamedTuple):
    exists: Any
    sequence: Sequence
    batch: Any
    head: Any
    token: Any
    diagonal: Any  # a query's kv_limit less its token
    origin: Any  # the first key of the first block after the prefix
    first_block: Any
    blocks: Any
    split: Any
    partial: Any  # negative unless the tile is split


@jit
def _packed_sequence(index, sched, C: gl.constexpr):
    """Describe a sequence. The two after the last are the rows that none owns, at the end and at the start."""
    count, owned = sched.num_seqs, index < sched.num_seqs
    real = gl.minimum(index, count - 1)
    q_start = load_clamped(sched.cu_seqlens + gl.minimum(index, count), 0, sched.q_len)
    q_end = load_clamped(sched.cu_seqlens + gl.where(owned, index + 1, 0), 0, sched.q_len)
    q_start, q_end = gl.where(index == count + 1, 0, q_start), gl.where(index == count, sched.q_len, q_end)
    k_start, first_key, kv_len = 0 * index, 0 * index, sched.kv_len
    if sched.cu_seqlens_k is not None:
        k_start = load_clamped(sched.cu_seqlens_k + real, 0, kv_len)
        kv_len = load_clamped(sched.cu_seqlens_k + real + 1, k_start, kv_len) - k_start
    if sched.kv_indptr is not None:
        k_start = load_clamped(sched.kv_indptr + real, 0, kv_len)
        kv_len = (load_clamped(sched.kv_indptr + real + 1, k_start, kv_len) - k_start) * C.page_size
    if sched.seq_lens is not None:
        kv_len = load_clamped(sched.seq_lens + real, 0, kv_len)
    if sched.first_key is not None:
        first_key = load_clamped(sched.first_key + real, 0, kv_len)
    q_end = gl.where(index > count + 1, 0, q_end)
    return Sequence(gl.where(owned, index, -1), q_start, q_end, k_start, first_key, gl.where(owned, kv_len, 0))


@jit
def _find_sequence(tile, cursor, sched, lane, C: gl.constexpr):
    """Return whether a packed tile exists, its sequence, its number within that, and the cursor for later tiles."""
    base, before = cursor
    found, searching, number = Sequence(lane, lane, lane, lane, lane, lane), gl.to_tensor(True), tile
    exists = ~searching
    while searching:
        each = _packed_sequence(base + lane, sched, C)
        tiles = _ceil_div(gl.maximum(each.q_end - each.q_start, 0), C.rows // C.pack) * sched.packs.value
        ends = ptx.prefix_sum(tiles)
        owner = ptx.popc(ptx.vote_ballot(before + ends <= tile))
        fields = [ptx.shfl_idx(field, owner) for field in each]
        found = Sequence(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5])
        number, exists = tile - before - ptx.shfl_idx(ends - tiles, owner), owner < 32
        searching = ~exists & (base + 30 < sched.num_seqs)
        base, before = base + gl.where(searching, 32, 0), before + gl.where(searching, ptx.shfl_idx(ends, 31), 0)
    return exists, found, number, Cursor(base, before)


@jit
def locate(item, cursor, sched, lane, C: gl.constexpr):
    """Return an item's `Tile`, and the new cursor. A CTA's items must rise."""
    TOKENS: gl.constexpr = C.rows // C.pack
    extra = gl.minimum(gl.maximum(item - sched.whole_tiles, 0), sched.split_tiles * sched.num_splits.value)
    is_split = (item >= sched.whole_tiles) & (extra < sched.split_tiles * sched.num_splits.value)
    split_tile, split = _divmod(extra, sched.num_splits)
    tile, partial = item - extra + split_tile, gl.where(is_split, extra, -1)
    if sched.cu_seqlens is None:
        turn, unit = _divmod(tile, sched.section)
        section, rank = _divmod(turn, sched.m_blocks)
        batch, pack = _divmod(section * sched.section.value + unit, sched.packs)
        exists, m_block = batch < sched.num_seqs, sched.m_blocks.value - 1 - rank
        seq = Sequence(batch, 0, sched.q_len, 0, 0, sched.kv_len)
    else:
        exists, seq, number, cursor = _find_sequence(tile, cursor, sched, lane, C)
        rank, pack = _divmod(number, sched.section)
        batch, m_blocks = 0, _ceil_div(seq.q_end - seq.q_start, TOKENS)
        if exists & (rank >= m_blocks):
            section = (rank.to(gl.uint32) // m_blocks.to(gl.uint32)).to(gl.int32)
            rank, pack = rank - section * m_blocks, pack + section * sched.section.value
        m_block = m_blocks - 1 - rank

    token = gl.where(exists, seq.q_start + m_block * TOKENS, 0)
    if C.block_causal:
        q_end = sched.q_len - rank * TOKENS
        token, seq = gl.maximum(q_end - TOKENS, 0), Sequence(batch, 0, q_end, 0, 0, sched.kv_len)
    last = gl.maximum(gl.minimum(token + TOKENS, seq.q_end) - 1, 0)
    diagonal = gl.where(sched.causal != 0, seq.kv_len - seq.q_end + 1, NO_DIAGONAL)
    limit = gl.load(sched.kv_limits + last) if C.block_causal else gl.minimum(last + diagonal, seq.kv_len)
    first_key = gl.maximum(gl.maximum(seq.q_start + diagonal, 0) - sched.window, seq.first_key + sched.prefix_len)
    origin = gl.maximum(gl.maximum(token + diagonal, 0) - sched.window, first_key) // C.alignment * C.alignment
    blocks = (sched.prefix_len + C.keys - 1) // C.keys + _ceil_div(gl.maximum(limit - origin, 0), C.keys)
    each, longer = _divmod(blocks, sched.num_splits)
    first_block = split * each + gl.minimum(split, longer)
    blocks = gl.where(is_split, each + (split < longer).to(gl.int32), blocks)
    seq = Sequence(seq.index, seq.q_start, seq.q_end, seq.k_start, first_key, seq.kv_len)
    blocks = gl.maximum(blocks, 1)  # a tile or split with no key gets one block, which is all masked
    head = pack * C.pack
    return Tile(exists, seq, batch, head, token, diagonal, origin, first_block, blocks, split, partial), cursor
