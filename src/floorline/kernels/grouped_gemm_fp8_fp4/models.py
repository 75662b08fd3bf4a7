"""FP4 experts in the model set: each projection alone."""

from typing import NamedTuple

from floorline.kernels.grouped_gemm_fp8_fp4.spec import GROUPED_GEMM, sizes
from floorline.kernels.spec_types import Builtin


class Layer(NamedTuple):
    model: str
    experts: int
    top_k: int
    width: int
    inner: int


LAYERS = (
    Layer("gpt-oss-20b", experts=32, top_k=4, width=2880, inner=2880),
    Layer("gpt-oss-120b", experts=128, top_k=4, width=2880, inner=2880),
    Layer("DeepSeek-V4.1-Flash", experts=384, top_k=6, width=5120, inner=2304),
    Layer("DeepSeek-V4.1-Flash, on one of eight expert-parallel ranks", experts=48, top_k=6, width=5120, inner=2304),
    Layer("DeepSeek-V4.1-Flash, on one of eight tensor-parallel ranks", experts=384, top_k=6, width=5120, inner=288),
)

# A layer's projections share a decode step and a prefill chunk, even and skewed.
MODELS = tuple(
    Builtin(
        f"grouped_gemm_fp8_fp4_e{experts}_n{n}_k{k}_top{top_k}",
        f"The {role} of {model}.",
        GROUPED_GEMM,
        sizes(experts, n, k) | {"top_k": top_k},
        [{"M": tokens * top_k, "skew": skew} for tokens, skew in steps],
        published=False,
        miniature={"M": 1, "skew": 0},
    )
    for model, experts, top_k, width, inner in LAYERS
    for role, n, k, steps in (
        ("gate and up projections", 2 * inner, width, ((32, 0), (4096, 1))),
        ("down projection", width, inner, ((32, 1), (4096, 0))),
    )
)
