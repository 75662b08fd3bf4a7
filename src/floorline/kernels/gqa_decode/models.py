"""Decode in the model set: over bf16, INT8 and FP8 pages, with even and skewed lengths."""

from floorline.kernels.gqa_decode.spec import BY_LENGTH, PAGED_FP8, PAGED_INT8, page_axes
from floorline.kernels.spec_types import Builtin


def _steps(page_size: int, *steps: tuple[int, int, int, int]) -> list[dict[str, int]]:
    return [page_axes(batch, keys, page_size) | {"skew": skew, "outlier": long} for batch, keys, skew, long in steps]


# Sequences, their keys together, skew and outlier. In the last, one sequence has about 32k keys and the others 1k.
_SINGLE, _EVEN, _LOGNORMAL, _ONE_LONG = (1, 32768, 0, 1), (64, 2**18, 0, 1), (64, 2**17, 1, 1), (32, 63 * 1024, 0, 32)
_BATCHES, _MINIATURE = (_EVEN, _LOGNORMAL, _ONE_LONG), (2, 256, 1, 1)
_LLAMA = {"num_qo_heads": 32, "num_kv_heads": 8, "head_dim": 128}

MODELS = (
    *(
        Builtin(
            f"gqa_decode_bf16_h{heads}_kv{kv_heads}_d128_ps{page_size}",
            f"One decode step of {model}.",
            BY_LENGTH,
            {"num_qo_heads": heads, "num_kv_heads": kv_heads, "head_dim": 128, "page_size": page_size},
            _steps(page_size, _SINGLE, *_BATCHES),
            published=False,
            miniature=_steps(page_size, _MINIATURE)[0],
        )
        for model, heads, kv_heads, page_size in (
            ("Llama 3.1 8B", 32, 8, 16),
            ("Llama 3.1 8B", 32, 8, 64),
            ("Llama 3.1 70B, on one of eight tensor-parallel ranks", 8, 1, 16),
        )
    ),
    Builtin(
        "gqa_decode_int8_h32_kv8_d128_ps64",
        "One decode step of Llama 3.1 8B, over INT8 pages that each have their own scales.",
        PAGED_INT8,
        _LLAMA | {"page_size": 64, "num_blocks": 1},
        _steps(64, *_BATCHES),
        published=False,
        miniature=_steps(64, _MINIATURE)[0],
    ),
    Builtin(
        "gqa_decode_fp8_h32_kv8_d128_ps16",
        "One decode step of Llama 3.1 8B, over e4m3 pages with a scale for each head.",
        PAGED_FP8,
        _LLAMA | {"page_size": 16},
        _steps(16, *_BATCHES),
        published=False,
        miniature=_steps(16, _MINIATURE)[0],
    ),
)
