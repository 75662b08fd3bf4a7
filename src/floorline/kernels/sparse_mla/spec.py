"""DeepSeek-V4.1-Flash's attention: shapes, what their rows list, cost and tolerance."""

from dataclasses import replace

from floorline.hardware.floor import Work
from floorline.kernels.planning import ceil_div
from floorline.kernels.sparse_mla.plan import HEAD_DIM, TILE, Problem
from floorline.kernels.spec_types import Argument, Axes, Builtin, Signature, Tolerance, countable

WINDOW = 128  # the newest tokens, which every row lists
DRAFTED = 6  # rows of one request: its token, and five speculative ones
SHARED = 0.8  # of a row's FP4 entries are those of its request's other rows

_Q = ("num_rows", "num_heads", "head_dim")
_AXES = {
    "num_rows": "Query tokens.",
    "num_heads": "Query heads.",
    "head_dim": "Width of a head, and of a token's vector.",
}
_QUERIES = Argument("q", _Q, ("bfloat16",), "Queries.", ("query",))
_SINK = Argument("sink", _Q[1:2], ("float32",), "A score with no value, for each head.", ("attn_sink",), optional=True)
_SM_SCALE = Argument(
    "sm_scale", None, ("float32",), "Multiplies the scores.", ("scale", "softmax_scale"), optional=True
)
_OUT = Argument("out", _Q, ("bfloat16",), "The tokens, weighted by the softmax of the scores.", ("output", "o"))
_LSE = Argument("lse", _Q[:2], ("float32",), "The scores' natural log-sum-exp, without the sink.")
# The probs and the output are rounded to bf16, about 1.7e-3 of a row each. A row of two keys is 10 times the size of
# one of 640, and so are its errors.
_OUT_TOLERANCE = Tolerance(element=2e-2, row=8e-3, by_row=True)
_STATISTIC_TOLERANCE = Tolerance(element=5e-5, row=5e-5)


def _problems(n: Axes, *lists: str) -> list[Problem]:
    keys = sum(ceil_div(n[topk], TILE) * TILE for topk in lists)
    return [Problem(n["num_rows"], n["num_heads"], keys, len(lists) > 1, aligned) for aligned in (True, False)]


def flops(heads: int, entries: int) -> int:
    """Count QK and PV over the `entries` that all rows list together."""
    return 4 * heads * HEAD_DIM * entries


def _work(n: Axes, entries: int, gathered_bytes: int, stats: int) -> Work:
    heads = n["num_rows"] * n["num_heads"]
    read, written = heads * 2 * HEAD_DIM + 4 * entries + gathered_bytes, heads * (2 * HEAD_DIM + 4 * stats)
    return Work(read, written, flops(n["num_heads"], entries))


def prefill_choices(n: Axes) -> tuple[int, list[int], list[int]]:
    """Count the compressed tokens in `kv`; by row, those that it can choose; and by row, the window tokens so far."""
    rows, tokens = countable("num_rows", n["num_rows"], 2**20), n["num_kv"]
    prefix, ratio = n.get("prefix_len", 0), max(n.get("ratio", 1), 1)
    recent = min(tokens, rows + min(prefix, WINDOW - 1)) if n["topk"] > WINDOW else tokens
    future = [(prefix + rows) // ratio - (prefix + row + 1) // ratio for row in range(rows)]
    compressed = tokens - recent
    choices = [max(compressed - each, 0) for each in future]
    return compressed, choices, [max(recent - rows + row + 1, 0) for row in range(rows)]


def _prefill_cost(n: Axes) -> Work:
    """Count the expected number of distinct tokens, for uniform choices."""
    compressed, choices, recent = prefill_choices(n)
    window = min(n["topk"], WINDOW)
    chosen = [min(each, n["topk"] - window) for each in choices]
    distinct, unchosen = float(min(n["num_kv"] - compressed, len(recent) + window - 1) if recent else 0), 1.0
    for row in reversed(range(len(choices))):
        unchosen *= 1 - chosen[row] / max(choices[row], 1)
        distinct += (choices[row] - (choices[row - 1] if row else 0)) * (1 - unchosen)
    return _work(n, sum(chosen) + sum(min(each, window) for each in recent), round(distinct) * 2 * HEAD_DIM, 2)


def requests(n: Axes) -> tuple[int, int]:
    """Return the number of requests, and the rows of each."""
    each = DRAFTED if n["num_rows"] % DRAFTED == 0 else 1
    return n["num_rows"] // each, each


def own_entries(n: Axes, bits: int) -> int:
    """Count the entries that a row lists and the one before it in its request does not."""
    return 1 if bits == 8 else n["topk4"] - round(SHARED * n["topk4"])


def _decode_cost(n: Axes) -> Work:
    (count, each), gathered = requests(n), 0
    for bits in (8, 4):
        distinct = count * (n[f"topk{bits}"] + (each - 1) * own_entries(n, bits))
        gathered += min(distinct, n[f"num_pages{bits}"] * n[f"page_size{bits}"]) * n[f"token_bytes{bits}"]
    return _work(n, n["num_rows"] * (n["topk8"] + n["topk4"]), gathered, 1)


def _cache(bits: int, description: str) -> Argument:
    axes = (f"num_pages{bits}", f"page_size{bits}", f"token_bytes{bits}")
    return Argument(f"cache{bits}", axes, ("uint8", "int8"), description)


def _indices(bits: int) -> Argument:
    return Argument(f"indices{bits}", ("num_rows", f"topk{bits}"), ("int32",), f"Slots of cache{bits}, or -1.")


def _length(name: str, *aliases: str) -> Argument:
    return Argument(name, _Q[:1], ("int32",), "Where a row's list ends.", aliases, optional=True)


PREFILL = Signature(
    family="sparse_mla",
    name="sparse_mla_prefill",
    op_type="sparse_mla_prefill",
    axes=_AXES
    | {
        "num_kv": "Compressed tokens, and then window tokens.",
        "topk": "Entries of a row's list.",
        "prefix_len": "Tokens before the first row.",
        "ratio": "Tokens for each compressed one.",
    },
    constraints=(f"head_dim == {HEAD_DIM}",),
    inputs=(
        _QUERIES,
        Argument("kv", ("num_kv", "head_dim"), ("bfloat16",), "Each token's key, which is its value too."),
        Argument("indices", ("num_rows", "topk"), ("int32",), "Rows of kv, or -1."),
        _SINK,
        _length("length", "topk_length"),
        _SM_SCALE,
    ),
    outputs=(_OUT, _LSE, Argument("max_logits", _Q[:2], ("float32",), "The largest scores.")),
    flops=lambda n: _prefill_cost(n).flops,
    cost=_prefill_cost,
    problems=lambda n: _problems(n, "topk"),
    operand="bf16",
    tolerances={"out": _OUT_TOLERANCE, "lse": _STATISTIC_TOLERANCE, "max_logits": _STATISTIC_TOLERANCE},
)
DECODE = Signature(
    family="sparse_mla",
    name="mixed_mla_decode",
    op_type="mixed_mla_decode",
    axes=_AXES
    | {
        f"{name}{bits}": f"{description} of the FP{bits} cache."
        for bits in (8, 4)
        for name, description in (
            ("num_pages", "Pages"),
            ("page_size", "Tokens in a page"),
            ("token_bytes", "Bytes of a token"),
            ("topk", "Entries in a row's list"),
        )
    },
    constraints=(f"head_dim == {HEAD_DIM}", "token_bytes8 == 528", "token_bytes4 == 288"),
    inputs=(
        _QUERIES,
        *(_cache(bits, f"FP{bits} codes, each token's followed by its scales.") for bits in (8, 4)),
        _indices(8),
        _indices(4),
        _SINK,
        _SM_SCALE,
    ),
    outputs=(_OUT, _LSE),
    flops=lambda n: _decode_cost(n).flops,
    cost=_decode_cost,
    problems=lambda n: _problems(n, "topk8", "topk4"),
    operand="bf16",
    tolerances={"out": _OUT_TOLERANCE, "lse": _STATISTIC_TOLERANCE},
)
DECODE_V4 = replace(
    DECODE,
    name="mixed_mla_decode_v4",
    label="mixed_mla_decode, V4's cache",
    axes={
        name: text.replace("FP8 cache", "window's cache").replace("FP4 cache", "compressed cache")
        for name, text in DECODE.axes.items()
    },
    constraints=(f"head_dim == {HEAD_DIM}", "token_bytes8 == 584", "token_bytes4 == 584"),
    inputs=(
        _QUERIES,
        *(_cache(bits, "A page has its tokens' FP8 and bf16 values, and then their scales.") for bits in (8, 4)),
        *DECODE.inputs[3:],
    ),
)


def chunk(rows: int, prefix: int, ratio: int = 0) -> dict[str, int]:
    tokens = rows + min(prefix, WINDOW - 1) + ((prefix + rows) // ratio if ratio else 0)
    return {"num_rows": rows, "num_kv": tokens, "prefix_len": prefix} | ({"ratio": ratio} if ratio else {})


def step(rows: int, page_size: int) -> dict[str, int]:
    """Return the axes of a decode step whose requests have 8192 tokens each."""
    count, _ = requests({"num_rows": rows})
    return {"num_rows": rows, "num_pages8": 2 * count + 1, "num_pages4": 32 * count + 1, "page_size4": page_size}


_MODEL = {"num_heads": 64, "head_dim": HEAD_DIM}
_FRESH = [(rows, 0) for rows in (128, 512, 1024, 2048, 4096, 8192)]

SIGNATURES = (DECODE, DECODE_V4, PREFILL)
BUILTINS = (
    Builtin(
        "mixed_mla_decode_deepseek41_h64_d512_k8128_k4512",
        "One decode step of DeepSeek-V4.1-Flash's attention, over 128 FP8 window tokens and 512 chosen FP4 ones.",
        DECODE,
        _MODEL | {"page_size8": 256, "token_bytes8": 528, "topk8": WINDOW, "token_bytes4": 288, "topk4": 512},
        [
            step(rows, page)
            for rows in (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 384)
            for page in (128, 256)
        ],
        published=False,
        miniature=step(1, 128),
    ),
    Builtin(
        "sparse_mla_prefill_h64_d512_k128",
        "A prefill chunk of DeepSeek-V4.1-Flash's attention, in a layer that sees only its window.",
        PREFILL,
        _MODEL | {"topk": WINDOW, "ratio": 1},
        [chunk(*each) for each in (*_FRESH, (256, 0), (2048, 8192), (8192, 8192))],
        published=False,
        miniature=chunk(3, 200),
    ),
    Builtin(
        "sparse_mla_prefill_h64_d512_k640",
        "The same in a layer that also sees 512 chosen compressed tokens.",
        PREFILL,
        _MODEL | {"topk": WINDOW + 512},
        [
            chunk(*each, ratio)
            for ratio in (1, 2)
            for each in (*_FRESH, (128, 8064), (512, 16384), (2048, 32768), (8192, 57344))
        ],
        published=False,
        miniature=chunk(2, 200, 2),
    ),
)
