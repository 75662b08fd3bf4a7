"""Dense, causal, packed and block-causal attention: shapes, cost and tolerance."""

import itertools
from dataclasses import replace

from floorline.kernels.attention.plan import MAX_PACK, Problem
from floorline.kernels.lengths import LENGTH_AXES, split
from floorline.kernels.spec_types import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    INDEX_DTYPES,
    Argument,
    Axes,
    Builtin,
    Signature,
    Tolerance,
)

Segments = tuple[tuple[str, int], ...]  # runs of text and single images, with their tokens

# Qwen-Image's requests: 1024 x 1024, 2048 x 2048, an edit, and two references. The last image is being generated.
REQUESTS: tuple[Segments, ...] = (
    (("text", 77), ("image", 4096)),
    (("text", 205), ("image", 16384)),
    (("text", 8), ("image", 4096), ("text", 53), ("image", 4096)),
    (("text", 8), ("image", 4128), ("text", 6), ("image", 4128), ("text", 71), ("image", 4128)),
)


def _tokens(request: Segments) -> int:
    return sum(count for _, count in request)


def segments(tokens: int) -> Segments:
    """Return the request of that length, or else a short prompt and one image."""
    other = (("text", tokens // 16), ("image", tokens - tokens // 16))
    return next((request for request in REQUESTS if _tokens(request) == tokens), other)


def matmul_flops(pairs: int, heads: int, head_dim: int, value_dim: int | None = None) -> int:
    """Count QK^T and PV, given the number of (query, key) pairs that the mask leaves."""
    return 2 * pairs * heads * (head_dim + (value_dim or head_dim))


def causal_pairs(queries: int, keys: int, window: int | None = None) -> int:
    rows = min(queries, keys)
    too_old = causal_pairs(queries, keys - window) if window and window < keys else 0
    return rows * keys - rows * (rows - 1) // 2 - too_old


def _visible_pairs(queries: int, tokens: int) -> int:
    pairs, request = 0, segments(tokens)
    for (kind, count), end in zip(request, itertools.accumulate(count for _, count in request), strict=True):
        rows = max(0, min(count, end - (tokens - queries)))
        pairs += causal_pairs(rows, end) if kind == "text" else rows * end
    return pairs


_AXES = {
    "q_len": "Query tokens of a sequence.",
    "batch_size": "Sequences.",
    "num_heads": "Heads.",
    "head_dim": "Channels of a head.",
}


def _tensor(name: str, length: str, description: str, *aliases: str) -> Argument:
    axes = ("batch_size", length, "num_heads", "head_dim")
    return Argument(name, axes, HALF_DTYPES, description, aliases, like=None if name == "q" else "q")


def _signature(name: str, op_type: str, more_axes: dict[str, str], *inputs: Argument) -> Signature:
    mask, keys = "none" if name == "attention" else "images", next(iter(more_axes), "q_len")

    def flops(n: Axes) -> int:
        pairs = n["q_len"] * n[keys] if mask == "none" else _visible_pairs(n["q_len"], n[keys])
        return matmul_flops(n["batch_size"] * pairs, n["num_heads"], n["head_dim"])

    def problems(n: Axes) -> list[Problem]:
        sizes = (n["q_len"], n.get(keys, n.get("kv_len", n["q_len"])), n["batch_size"], n["num_heads"], n["head_dim"])
        masks = ("none", "causal") if mask == "none" else (mask,)
        groups = [2**power for power in range(MAX_PACK.bit_length()) if n["num_heads"] % 2**power == 0]
        return [
            *(Problem(*sizes, each, False, True, group=group, plain=False) for each in masks for group in groups),
            *(Problem(*sizes, each, False, regular) for each in masks for regular in (True, False)),
        ]

    scale = Argument("scale", None, ("float32",), "Of the scores.", ("sm_scale", "softmax_scale"), optional=True)
    return Signature(
        family="attention",
        name=name,
        label=name.removeprefix("cached_"),
        op_type=op_type,
        axes=_AXES | more_axes,
        inputs=(_tensor("q", "q_len", "Queries.", "query"), *inputs, scale),
        outputs=(_tensor("out", "q_len", "The weighted sums of the values.", "output", "o"),),
        flops=flops,
        problems=problems,
        operand="bf16",
        constraints=("total_len == prefix_len + q_len",) if "prefix_len" in more_axes else (),
        # Rounding the probs and the result to bf16 each add 1.7e-3 of a row. Under a mask, a row of one key is
        # fifty times as large as one of thousands, so each row is judged by its own size.
        tolerances={"out": Tolerance(element=2e-2, row=1e-2, by_row=True)},
    )


def _keys_and_values(length: str) -> tuple[Argument, ...]:
    return _tensor("k", length, "Keys.", "key"), _tensor("v", length, "Values.", "value")


def _image_ids(length: str) -> Argument:
    return Argument("image_ids", (length,), ("int32", "int64"), "-1 for text, and one id for each image's tokens.")


DENSE = _signature("attention", "attention", {"kv_len": "Keys of a sequence."}, *_keys_and_values("kv_len"))
FIRST_STEP = _signature("block_causal_attention", "attention", {}, *_keys_and_values("q_len"), _image_ids("q_len"))
CACHED = _signature(
    "cached_block_causal_attention",
    "attention",
    {"total_len": "Cached and new tokens.", "prefix_len": "Cached tokens."},
    *_keys_and_values("q_len"),
    _tensor("k_prefix", "prefix_len", "The cached tokens' keys."),
    _tensor("v_prefix", "prefix_len", "The cached tokens' values."),
    _image_ids("total_len"),
)

_KV_HEADS = {"num_kv_heads": "Key and value heads."}
_KV = ("batch_size", "q_len", "num_kv_heads", "head_dim")


def _causal_problems(n: Axes) -> list[Problem]:
    if "num_kv_heads" not in n:  # the unmasked signature poses the problems of every group
        return []
    sizes = (n["q_len"], n["q_len"], n["batch_size"], n["num_heads"], n["head_dim"], "causal", False)
    group = max(n["num_heads"] // max(n["num_kv_heads"], 1), 1)
    return [Problem(*sizes, regular, group=group, window=n.get("window", 0)) for regular in (True, False)]


CAUSAL = replace(
    DENSE,
    problems=_causal_problems,
    name="causal_attention",
    label="attention, causal",
    op_type="causal_attention",
    axes=_AXES | _KV_HEADS,
    constraints=("num_heads % num_kv_heads == 0",),
    inputs=tuple(replace(each, axes=_KV) if each.name in ("k", "v") else each for each in DENSE.inputs),
    flops=lambda n: matmul_flops(n["batch_size"] * causal_pairs(n["q_len"], n["q_len"]), n["num_heads"], n["head_dim"]),
)


def _windowed_flops(n: Axes) -> int:
    """Count the window's pairs. A definition with no `window` axis gets the least that any window has."""
    pairs = causal_pairs(n["q_len"], n["q_len"], n.get("window", 1))
    return matmul_flops(n["batch_size"] * pairs, n["num_heads"], n["head_dim"])


_WINDOW = Argument("window", None, ("int32",), "Keys that a query sees, its own included.")
_SINK = Argument("sink", ("num_heads",), FLOAT_DTYPES[::-1], "A score with no value, for each head.")
WINDOWED = replace(
    CAUSAL,
    name="windowed_attention",
    label="attention, windowed",
    optional_axes={"window": "The value of the input `window`, by which the work is counted."},
    inputs=(*CAUSAL.inputs, _WINDOW),
    flops=_windowed_flops,
)
WITH_SINKS = replace(WINDOWED, name="windowed_attention_with_sinks", inputs=(*WINDOWED.inputs, _SINK))


def ragged_lengths(n: Axes) -> tuple[list[int], list[int]]:
    """Draw the packed sequences' queries and keys. Where the totals are equal, so are the two lists."""
    sequences = max(n["len_indptr"] - 1, 0)
    return split(n["total_q"], sequences, n), split(n["total_kv"], sequences, n)


def _ragged_flops(n: Axes) -> int:
    """Count the drawn lengths' work. Without LENGTH_AXES they are even, the least for prompts with no prefix."""
    pairs = sum(map(causal_pairs, *ragged_lengths(n)))
    return matmul_flops(pairs, n["num_qo_heads"], n["head_dim"], n.get("vo_dim"))


def _ragged_problems(n: Axes) -> list[Problem]:
    if "total_q" not in n:  # the axes of a batched call pose no packed problem
        return []
    sizes = (n["total_q"], n["total_kv"], n["len_indptr"] - 1, n["num_qo_heads"], n["head_dim"])
    group = max(n["num_qo_heads"] // max(n["num_kv_heads"], 1), 1)
    return [Problem(*sizes, "causal", True, regular, n.get("vo_dim", 0), group) for regular in (True, False)]


_PACKED_Q, _PACKED_KV = ("total_q", "num_qo_heads", "head_dim"), ("total_kv", "num_kv_heads", "head_dim")
RAGGED = Signature(
    family="attention",
    name="gqa_ragged_prefill",
    label="attention, packed",
    op_type="gqa_ragged",
    axes={
        "total_q": "Query tokens of all the sequences together.",
        "total_kv": "Keys of all the sequences together.",
        "len_indptr": "Sequences, plus one.",
        "num_qo_heads": "Query heads.",
        **_KV_HEADS,
        "head_dim": _AXES["head_dim"],
    },
    optional_axes=LENGTH_AXES,
    constraints=("num_qo_heads % num_kv_heads == 0",),
    inputs=(
        Argument("q", _PACKED_Q, HALF_DTYPES, "Queries.", ("query",)),
        Argument("k", _PACKED_KV, HALF_DTYPES, "Keys.", ("key",), like="q"),
        Argument("v", _PACKED_KV, HALF_DTYPES, "Values.", ("value",), like="q"),
        Argument("qo_indptr", ("len_indptr",), INDEX_DTYPES, "Where each sequence's queries start."),
        Argument("kv_indptr", ("len_indptr",), INDEX_DTYPES, "Where its keys start."),
        Argument("sm_scale", None, ("float32",), "Multiplies the scores.", ("scale",), optional=True),
    ),
    outputs=(
        Argument("out", _PACKED_Q, HALF_DTYPES, "Causal attention within each sequence.", ("output", "o"), like="q"),
        Argument("lse", _PACKED_Q[:2], ("float32",), "The scores' log-sum-exp, in base 2."),
    ),
    flops=_ragged_flops,
    problems=_ragged_problems,
    operand="bf16",
    tolerances={**DENSE.tolerances, "lse": Tolerance(element=1e-3, row=1e-3)},
)


def _narrow_values(arguments: tuple[Argument, ...]) -> tuple[Argument, ...]:
    return tuple(
        replace(each, axes=(*each.axes[:-1], "vo_dim")) if each.axes and each.name in ("v", "out") else each
        for each in arguments
    )


NARROW_VALUES = replace(
    RAGGED,
    name="mla_ragged_prefill",
    op_type="mla_ragged",
    axes={**RAGGED.axes, "vo_dim": "Channels of a value head."},
    inputs=_narrow_values(RAGGED.inputs),
    outputs=_narrow_values(RAGGED.outputs),
)

# Video and audio tokens of nine LTX-2.5 clips. A prompt always has 1024.
_CLIPS = (
    *((2688, 51), (6144, 126), (11904, 251), (6630, 101), (8160, 126), (12750, 201)),
    *((14280, 51), (20400, 76), (32640, 126)),
)
_VIDEO = {pair for video, _ in _CLIPS for pair in ((video, video), (video, 1024))}
_AUDIO = {pair for video, audio in _CLIPS for pair in ((video, audio), (audio, video), (audio, audio), (audio, 1024))}
_HEADS = {"num_heads": 32, "head_dim": 128}

SIGNATURES = (DENSE, FIRST_STEP, CACHED, CAUSAL, WINDOWED, WITH_SINKS, RAGGED, NARROW_VALUES)
BUILTINS = (
    *(
        Builtin(
            f"noncausal_dense_attention_h32_d{size}",
            f"LTX-2.5's attention {role}.",
            DENSE,
            _HEADS | {"head_dim": size},
            [{"batch_size": 1, "q_len": queries, "kv_len": keys} for queries, keys in sorted(pairs)],
            published=False,
            miniature={"batch_size": 1, "q_len": 51, "kv_len": 76},
        )
        for size, pairs, role in ((64, _AUDIO, "to or from audio"), (128, _VIDEO, "from video to video and to text"))
    ),
    Builtin(
        "prefix_cached_block_causal_h32_d128",
        "Qwen-Image's later denoising steps: the target image against the cached prompt and references, and itself.",
        CACHED,
        _HEADS,
        [
            {"batch_size": 1, "q_len": each[-1][1], "prefix_len": _tokens(each[:-1]), "total_len": _tokens(each)}
            for each in REQUESTS
        ],
        published=False,
        miniature={"batch_size": 1, "q_len": 45, "prefix_len": 3, "total_len": 48},
    ),
    Builtin(
        "prefix_cached_block_causal_h32_d128_prefix0",
        "Qwen-Image's first denoising step, over the prompt, the references and the target image.",
        FIRST_STEP,
        _HEADS,
        [{"batch_size": 1, "q_len": _tokens(each)} for each in REQUESTS],
        published=False,
        miniature={"batch_size": 1, "q_len": 48},
    ),
)
