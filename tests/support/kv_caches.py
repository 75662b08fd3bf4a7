"""Random calls over a KV cache, with NaN in every slot that must not be read, and attention in fp64 to judge them."""

import math

import torch

from support.kernels import DEVICE, generator

LAYOUTS, CACHES = ("contiguous", "table", "packed"), ("half", "int8", "fp8")
OPTIONS = ("window", "sink", "softcap", "sm_scale", "first_key")


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=generator(seed), device=DEVICE).to(dtype)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def by_hand(q, keys, values, window=None, sink=None, sm_scale=None, softcap=None, first_key=0):
    """Attend for one sequence in fp64, a token at a time: q [T, Hq, D], and its keys and values [N, Hkv, D]."""
    q, (keys, values) = q.double(), (t.double().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (keys, values))
    output, lse = torch.zeros_like(q), q.new_zeros(q.shape[:2])
    for token in range(len(q)):
        end = max(len(keys) - len(q) + token + 1, 0)
        seen = slice(max(end - (window or end), first_key, 0), end)
        scores = (keys[seen] * q[token]).sum(2) * (q.shape[2] ** -0.5 if sm_scale is None else sm_scale)
        weights = (scores if softcap is None else softcap * (scores / softcap).tanh()).exp()
        row_sum = weights.sum(0) + (0 if sink is None else sink.double().exp())
        output[token] = (weights[..., None] * values[seen]).sum(0) / row_sum.clamp(min=1e-300)[:, None]
        lse[token] = row_sum.log()
    return output.cpu(), lse.cpu()


def _stored(rng, kind, values, hidden, per_block, scale_dtype, seed):
    """Return a cache of this kind, its scale or None, and the values that it stands for."""
    pages, page_size, kv_heads, size = values.shape
    if kind == "half":
        return values.masked_fill(hidden[..., None, None], math.nan), None, values
    if kind == "fp8":
        scale = (normal(*rng.choice([(), (1,), (kv_heads,)]), seed=seed).sigmoid() / 24).to(scale_dtype)
        codes = (48 * values.float()).masked_fill(hidden[..., None, None], math.nan).to(torch.float8_e4m3fn)
        return codes, scale, codes.double() * scale.double().reshape(-1, 1)
    codes = (48 * values.float()).round().clamp(-128, 127).to(torch.int8)
    shape = (pages, page_size // 64, kv_heads, size) if per_block else (kv_heads, size)
    scale = (normal(*shape, seed=seed).sigmoid() / 24).to(scale_dtype)
    values = codes * (scale.repeat_interleave(64, 1) if per_block else scale).double()
    if per_block:
        scale[hidden.view(pages, -1, 64).all(2)] = math.nan
    return codes, scale, values


def draw_call(rng, layout, kind, lengths, tokens, size, options=OPTIONS, kv_heads=None, group=None):
    """Draw arguments for sequences of these `lengths` and new `tokens`, with q packed, and what they should give."""
    seed, batch, capacity = rng.randrange(2**20), len(lengths), -(-max(*lengths, 1) // 128) * 128
    dtype, index = rng.choice([torch.bfloat16, torch.float16]), rng.choice([torch.int32, torch.int64])
    group, kv_heads = group or rng.choice([1, 3, 4]), kv_heads or rng.choice([1, 2])
    per_block, scale_dtype = rng.random() < 0.7, rng.choice([torch.bfloat16, torch.float16, torch.float32])
    page_size = rng.choice([64, 128] if kind == "int8" and per_block else [1, 5, 16])
    page_size = capacity if layout == "contiguous" else page_size
    each = -(-capacity // page_size)
    order = range(batch * each) if layout == "contiguous" else rng.sample(range(batch * each), batch * each)
    table = ints(list(order), torch.int64).view(batch, each)
    firsts = [rng.choice([-3, 0, 1, 70, n // 2, n - 1, n, n + 9]) if "first_key" in options else 0 for n in lengths]
    drawn = {
        "window": rng.choice([1, 70, 200, max(capacity // 2, 1)]),
        "sink": normal(kv_heads * group, dtype=torch.float32) + 2,
        "softcap": rng.choice([0.7, 5.0, 50.0]),
        "sm_scale": rng.choice([0.07, -0.1]),
    }
    drawn = {name: value for name, value in drawn.items() if name in options}
    arguments = {"q": normal(sum(tokens), kv_heads * group, size, dtype=dtype, seed=seed), **drawn}
    arguments["seq_lens"] = ints(lengths, index)
    if "first_key" in options:
        arguments["first_key"] = ints(firsts, index)
    if layout == "table":
        arguments["page_table"] = table.to(index)
    if layout == "packed":
        counts = [-(-length // page_size) for length in lengths]
        arguments["kv_indptr"] = ints([0, *counts], index).cumsum(0).to(index)
        arguments["kv_indices"] = torch.cat([row[:n] for row, n in zip(table, counts, strict=True)]).to(index)
    position = torch.arange(each * page_size, device=DEVICE)
    oldest = torch.maximum(ints(firsts), ints(lengths) - ints(tokens) + 1 - drawn.get("window", 2**30))
    hidden = torch.empty(batch * each, page_size, dtype=torch.bool, device=DEVICE)
    hidden[table] = ((position < oldest[:, None]) | (position >= ints(lengths)[:, None])).view(batch, each, page_size)
    real = []
    for i, side in enumerate("kv"):
        values = normal(batch * each, page_size, kv_heads, size, dtype=dtype, seed=seed + i + 1)
        arguments[f"{side}_cache"], scale, values = _stored(rng, kind, values, hidden, per_block, scale_dtype, i)
        arguments |= {} if scale is None else {f"{side}_scale": scale}
        real.append(values[table].flatten(1, 2))
    rows = [
        by_hand(q, real[0][b, :n], real[1][b, :n], first_key=firsts[b], **drawn)
        for b, (q, n) in enumerate(zip(arguments["q"].split(tokens), lengths, strict=True))
    ]
    return arguments, tuple(map(torch.cat, zip(*rows, strict=True)))


def options_for(seed):
    """Go through no option, each alone, all together, and then pairs."""
    choices = [(), *((name,) for name in OPTIONS), OPTIONS, *zip(OPTIONS[:4], OPTIONS[:0:-1], strict=True)]
    return choices[seed % len(choices)]
