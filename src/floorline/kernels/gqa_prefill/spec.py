"""Prefill over a paged cache, as FlashInfer's `gqa_paged_prefill` definitions have it: cost and tolerance."""

from dataclasses import replace

from floorline.kernels.attention.spec import causal_pairs
from floorline.kernels.gqa_decode import spec as decode_spec
from floorline.kernels.gqa_decode.spec import PAGED, page_axes
from floorline.kernels.gqa_prefill.plan import Problem
from floorline.kernels.lengths import LENGTH_AXES, split
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.spec_types import INDEX_DTYPES, Argument, Axes, Builtin, Signature, Tolerance, countable


def _sequences(n: Axes) -> int:
    return max(n["len_indptr"] - 1, 0)


def drawn_lengths(n: Axes) -> tuple[list[int], list[int]]:
    """Return each sequence's new tokens, and its pages."""
    sequences = max(countable("len_indptr", n["len_indptr"], 2**20) - 1, 0)
    return split(n["total_q"], sequences, n), split(n["num_kv_indices"], sequences, n)


def _flops(n: Axes, unfilled: int) -> int:
    """Count QK^T and PV for the drawn lengths, if each last page lacks `unfilled` keys."""
    lengths = zip(*drawn_lengths(n), strict=True)
    pairs = sum(causal_pairs(tokens, max(pages * n["page_size"] - unfilled, 0)) for tokens, pages in lengths)
    return 4 * pairs * n["num_qo_heads"] * n["head_dim"]


def _problems(n: Axes) -> list[Problem]:
    context = next_power_of_2(ceil_div(n["num_kv_indices"], max(_sequences(n), 1)) * n["page_size"])
    heads = (n["num_kv_heads"], n["num_qo_heads"] // max(n["num_kv_heads"], 1), n["head_dim"])
    return [
        Problem(n["total_q"], _sequences(n), context, *heads, page_size, cache, aligned)
        for page_size in (n["page_size"], 0)
        for cache in ("half", "fp8", "int8")
        for aligned in (True, False)
    ]


def _packed(argument: Argument) -> Argument:
    return replace(argument, axes=("total_q", *(argument.axes or ())[1:]))


_Q, *_CACHE, _SM_SCALE = PAGED.inputs
_STARTS = Argument("qo_indptr", ("len_indptr",), INDEX_DTYPES, "Where each sequence's new tokens start.")
FULL_PAGES = Signature(
    family="gqa_prefill",
    name="gqa_paged_prefill",
    label="gqa_prefill",
    op_type=PAGED.op_type,
    axes={
        "total_q": "New tokens of all the sequences together.",
        **{name: text for name, text in PAGED.axes.items() if name != "batch_size"},
    },
    optional_axes=LENGTH_AXES,
    constraints=PAGED.constraints[:1],
    inputs=(_packed(_Q), _STARTS, *_CACHE, _SM_SCALE),
    outputs=tuple(map(_packed, PAGED.outputs)),
    flops=lambda n: _flops(n, 0),
    problems=_problems,
    operand="bf16",
    # A row of one key is fifty times as large as one of thousands, so each row is judged by its own size.
    tolerances={"output": Tolerance(element=2e-2, row=1e-2, by_row=True), "lse": PAGED.tolerances["lse"]},
    touched=PAGED.touched,
)


def _partly_filled(name: str, decode: Signature) -> Signature:
    """Make a signature whose sequences end where those of the `decode` one do. Their last keys do not count."""
    return replace(
        FULL_PAGES,
        name=name,
        axes={**FULL_PAGES.axes, "batch_size": "Sequences."},
        constraints=decode.constraints,
        inputs=(*FULL_PAGES.inputs[:-1], *decode.inputs[-2:]),
        flops=lambda n: _flops(n, n["page_size"] - 1),
        touched=lambda n: {"num_pages": min(n["num_pages"], max(n["num_kv_indices"] - _sequences(n), 0))},
    )


BY_LAST_PAGE = _partly_filled("gqa_paged_prefill_last_page", decode_spec.BY_LAST_PAGE)
BY_LENGTH = _partly_filled("gqa_paged_prefill_seq_lens", decode_spec.BY_LENGTH)

SIGNATURES = (FULL_PAGES, BY_LAST_PAGE, BY_LENGTH)
BUILTINS = (
    Builtin(
        "gqa_prefill_batched_h32_kv8_d128_ps16",
        "Several prompts of Llama 3.1 8B with lognormal lengths, of which three quarters were cached before.",
        BY_LENGTH,
        {"num_qo_heads": 32, "num_kv_heads": 8, "head_dim": 128, "page_size": 16, "skew": 1},
        [{"total_q": tokens, **page_axes(batch, 4 * tokens, 16)} for batch, tokens in ((4, 1024), (32, 8192))],
        published=False,
        miniature={"total_q": 20, **page_axes(2, 96, 16)},
    ),
)
