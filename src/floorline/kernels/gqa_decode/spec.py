"""Llama 3.1 8B's attention over a paged, a contiguous and an INT8 cache: shapes, cost and tolerance."""

import itertools
from dataclasses import replace

from floorline.kernels.gqa_decode.plan import SCALE_BLOCK, Problem
from floorline.kernels.lengths import LENGTH_AXES
from floorline.kernels.planning import ceil_div, next_power_of_2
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

_Q = ("batch_size", "num_qo_heads", "head_dim")
_CACHE = ("batch_size", "kv_len", "num_kv_heads", "head_dim")
_PAGES = ("num_pages", "page_size", "num_kv_heads", "head_dim")
_SCALES = ("batch_size", "num_blocks", "num_kv_heads", "head_dim")
_AXES = {
    "batch_size": "Sequences that each decode one token.",
    "num_qo_heads": "Query heads.",
    "num_kv_heads": "Key and value heads.",
    "head_dim": "Width of a head.",
}
_KV_LEN = {"kv_len": "Keys of each sequence."}
_GROUPED = "num_qo_heads % num_kv_heads == 0"
_SM_SCALE = Argument("sm_scale", None, ("float32",), "Multiplies the scores.", ("scale",), optional=True)
_K_SCALE = Argument("k_scale", _SCALES, FLOAT_DTYPES, "Multiplies each channel of a block of keys.", structured=True)
_OUTPUT = Argument(
    "output", _Q, HALF_DTYPES, "The values, weighted by the softmax of the scores.", ("out", "o"), like="q"
)
# The probs and the output are rounded to bf16, and with scales so is the query: about 1.7e-3 of a row each.
_TOLERANCE = Tolerance(element=2e-2, row=8e-3)


def _inputs(axes: tuple[str, ...], int8: bool = False) -> tuple[Argument, ...]:
    dtypes, like = (("int8",), None) if int8 else (HALF_DTYPES, "q")
    return (
        Argument("q", _Q, HALF_DTYPES[:1] if int8 else HALF_DTYPES, "Queries.", ("query",)),
        Argument("k_cache", axes, dtypes, "Keys.", ("k", "key"), like=like),
        Argument("v_cache", axes, dtypes, "Values.", ("v", "value"), like=like),
    )


def flops(keys: int, queries: int, head_dim: int) -> int:
    """Count QK^T and PV, for the `keys` of the whole batch and the `queries` of one sequence."""
    return 4 * keys * queries * head_dim


def _problems(n: Axes, paged: bool, int8: bool, fp8: bool = False) -> list[Problem]:
    keys = n["kv_len"] if "kv_len" in n else ceil_div(n["num_kv_indices"], max(n["batch_size"], 1)) * n["page_size"]
    sizes = (next_power_of_2(keys), n["num_kv_heads"], n["num_qo_heads"] // max(n["num_kv_heads"], 1), n["head_dim"])
    layouts = itertools.product((True, False), ("full", "limit", "mean") if paged else ("full", "limit"))
    return [Problem(n["batch_size"], *sizes, paged, int8, aligned, fp8, lengths) for aligned, lengths in layouts]


CONTIGUOUS = Signature(
    family="gqa_decode",
    name="gqa_decode",
    op_type="gqa_decode",
    axes=_AXES | _KV_LEN,
    constraints=(_GROUPED,),
    inputs=(*_inputs(_CACHE), _SM_SCALE),
    outputs=(_OUTPUT,),
    flops=lambda n: flops(n["batch_size"] * n["kv_len"], n["num_qo_heads"], n["head_dim"]),
    problems=lambda n: _problems(n, paged=False, int8=False),
    operand="bf16",
    tolerances={"output": _TOLERANCE},
)
INT8 = replace(
    CONTIGUOUS,
    name="gqa_decode_int8",
    label="gqa_decode, INT8",
    axes=_AXES | _KV_LEN | {"num_blocks": "Blocks of keys that each have their own scales."},
    constraints=(_GROUPED, f"kv_len % ({SCALE_BLOCK} * num_blocks) == 0"),
    inputs=(
        *_inputs(_CACHE, int8=True),
        _K_SCALE,
        replace(_K_SCALE, name="v_scale", description="Multiplies each channel of a block of values.", like="k_scale"),
        _SM_SCALE,
    ),
    problems=lambda n: _problems(n, paged=False, int8=True),
)
PAGED = Signature(
    family="gqa_decode",
    name="gqa_paged_decode",
    label="gqa_decode, paged",
    op_type="gqa_paged",
    axes={
        **_AXES,
        "num_pages": "Pages in the cache.",
        "page_size": "Tokens in a page.",
        "len_indptr": "Sequences, plus one.",
        "num_kv_indices": "Pages of all the sequences together.",
    },
    constraints=(_GROUPED, "len_indptr == batch_size + 1", "page_size == 1"),
    inputs=(
        *_inputs(_PAGES),
        Argument("kv_indptr", ("len_indptr",), INDEX_DTYPES, "Where each sequence's page numbers start."),
        Argument("kv_indices", ("num_kv_indices",), INDEX_DTYPES, "Page numbers."),
        _SM_SCALE,
    ),
    outputs=(_OUTPUT, Argument("lse", _Q[:2], ("float32",), "The scores' log-sum-exp, in base 2.")),
    flops=lambda n: flops(n["num_kv_indices"] * n["page_size"], n["num_qo_heads"], n["head_dim"]),
    problems=lambda n: _problems(n, paged=True, int8=False),
    operand="bf16",
    tolerances={"output": _TOLERANCE, "lse": Tolerance(element=1e-3, row=1e-3)},
    touched=lambda n: {"num_pages": min(n["num_pages"], n["num_kv_indices"])},
)


def page_axes(batch: int, keys: int, page_size: int) -> dict[str, int]:
    pages = ceil_div(keys, page_size)
    return {"batch_size": batch, "num_pages": pages, "len_indptr": batch + 1, "num_kv_indices": pages}


def _full_pages(n: Axes) -> int:
    """Count the pages that are read whole. The axes do not tell how much of each sequence's last one is."""
    return max(n["num_kv_indices"] - n["batch_size"], 0)


def _partly_filled(name: str, lengths: Argument) -> Signature:
    """Make a signature for pages of many tokens, in which `lengths` says where each sequence ends."""
    return replace(
        PAGED,
        name=name,
        constraints=PAGED.constraints[:2],
        optional_axes=LENGTH_AXES,
        inputs=(*PAGED.inputs[:-1], lengths, _SM_SCALE),
        flops=lambda n: flops(_full_pages(n) * n["page_size"], n["num_qo_heads"], n["head_dim"]),
        touched=lambda n: {"num_pages": min(n["num_pages"], _full_pages(n))},
    )


BY_LAST_PAGE = _partly_filled(
    "gqa_paged_decode_last_page", Argument("kv_last_page_len", _Q[:1], INDEX_DTYPES, "Keys in each last page.")
)
BY_LENGTH = _partly_filled(
    "gqa_paged_decode_seq_lens", Argument("seq_lens", _Q[:1], INDEX_DTYPES, "Keys of each sequence.")
)
_PAGE_SCALES = ("num_pages", *_SCALES[1:])
PAGED_INT8 = replace(
    BY_LENGTH,
    name="gqa_paged_decode_int8",
    label="gqa_decode, paged INT8",
    axes={**PAGED.axes, "num_blocks": "Blocks of a page that each have their own scales."},
    constraints=(*BY_LENGTH.constraints, f"page_size % ({SCALE_BLOCK} * num_blocks) == 0"),
    inputs=(
        *_inputs(_PAGES, int8=True),
        *(replace(each, axes=_PAGE_SCALES) for each in INT8.inputs if each.axes == _SCALES),
        *BY_LENGTH.inputs[3:],
    ),
    problems=lambda n: _problems(n, paged=True, int8=True),
    # The scaled query is rounded to bf16, which moves each score by about 2e-3.
    tolerances={"output": _TOLERANCE, "lse": Tolerance(element=4e-3, row=4e-3)},
)
PAGED_FP8 = replace(
    BY_LENGTH,
    name="gqa_paged_decode_fp8",
    label="gqa_decode, paged FP8",
    inputs=(
        BY_LENGTH.inputs[0],
        *(replace(cache, dtypes=("float8_e4m3fn",), like=None) for cache in BY_LENGTH.inputs[1:3]),
        *(
            Argument(f"{side}_scale", ("num_kv_heads",), FLOAT_DTYPES[::-1], "Multiplies each head.", structured=True)
            for side in "kv"
        ),
        *BY_LENGTH.inputs[3:],
    ),
    problems=lambda n: _problems(n, paged=True, int8=False, fp8=True),
)

_LLAMA = {"num_qo_heads": 32, "num_kv_heads": 8, "head_dim": 128}
_CONTEXTS = {1: (1024, 4096, 16384, 131072), 8: (4096,), 16: (1024, 4096), 64: (1024, 4096)}  # by batch size
_FULL = [{"batch_size": batch, "kv_len": keys} for batch, contexts in _CONTEXTS.items() for keys in contexts]
# By batch size, the published workloads' (pages in use, pages in the cache).
_CAPTURES = {
    1: (
        (2, 18), (10, 11), (14, 15), (38, 55), (42, 59), (46, 63),
        (50, 67), (54, 71), (57, 74), (61, 78), (65, 82), (73, 9316),
        (98, 9341), (173, 223), (356, 406), (547, 597),
    ),
    16: (
        (1034, 1069), (1193, 1220), (1369, 1396), (1529, 1556), (1705, 1732), (1865, 1892),
        (2025, 2052), (2185, 2212), (2345, 2372), (2521, 2548), (2681, 2708), (2841, 2868),
        (3017, 3044), (4298, 4333), (12942, 81390), (20911, 30163),
    ),
    64: (
        (50902, 60071), (53334, 62605), (53782, 63053), (54166, 63437), (54550, 63821), (54934, 64205),
        (55382, 64653), (55766, 65037), (56150, 65421), (56534, 65805), (56982, 66253), (57366, 66637),
        (57750, 67021), (58134, 67405), (58582, 67853), (58966, 68237),
    ),
}  # fmt: skip

SIGNATURES = (CONTIGUOUS, INT8, PAGED, BY_LAST_PAGE, BY_LENGTH, PAGED_INT8, PAGED_FP8)
BUILTINS = (
    Builtin(
        "gqa_decode_h32_kv8_d128",
        "One decode step of Llama 3.1 8B's attention, over a contiguous bf16 cache.",
        CONTIGUOUS,
        _LLAMA,
        _FULL,
        published=False,
    ),
    Builtin(
        "gqa_decode_int8_h32_kv8_d128",
        f"The same step over an INT8 cache, with scales for each channel of every {SCALE_BLOCK} tokens.",
        INT8,
        _LLAMA,
        [axes | {"num_blocks": axes["kv_len"] // SCALE_BLOCK} for axes in _FULL],
        published=False,
    ),
    Builtin(
        "gqa_paged_decode_h32_kv8_d128_ps1",
        "One decode step of Llama 3.1 8B's attention, over a cache with one token a page.",
        PAGED,
        _LLAMA | {"page_size": 1},
        [
            {"batch_size": batch, "num_pages": pages, "len_indptr": batch + 1, "num_kv_indices": used}
            for batch, captures in _CAPTURES.items()
            for used, pages in captures
        ],
        published=True,
        scalars={"sm_scale": 128**-0.5},
    ),
)
