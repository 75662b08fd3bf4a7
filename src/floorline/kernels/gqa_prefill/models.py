"""Chunked prefill in the model set."""

from floorline.kernels.gqa_decode.spec import page_axes
from floorline.kernels.gqa_prefill.spec import BY_LENGTH
from floorline.kernels.spec_types import Builtin

MODELS = tuple(
    Builtin(
        f"gqa_prefill_h32_kv8_d128_ps{page_size}",
        "A chunk of one prompt of Llama 3.1 8B, after a cached prefix.",
        BY_LENGTH,
        {"num_qo_heads": 32, "num_kv_heads": 8, "head_dim": 128, "page_size": page_size},
        [{"total_q": chunk, **page_axes(1, prefix + chunk, page_size)} for chunk, prefix in chunks],
        published=False,
        miniature={"total_q": 20, **page_axes(2, 256, page_size)},
    )
    for page_size, chunks in (
        (1, ((512, 0), (2048, 8192), (8192, 65536))),
        (16, ((512, 65536), (2048, 0), (8192, 8192))),
        (64, ((512, 8192), (2048, 65536), (8192, 0))),
    )
)
