"""The PyTorch code that the fused GEMVs replace, up to the tokens past which `gemm` is much faster."""

from floorline.kernels.pattern_types import Pattern

PATTERNS = (
    Pattern(
        "rmsnorm_gemv",
        "linear(rms_norm(x))",
        lambda sizes: sizes["linear"].rows <= 16,
        extras={"weight offset": "with weight_offset=1"},
    ),
    Pattern("swiglu_gemv", "mul(silu(linear(x)), linear(x))", lambda sizes: sizes["linear"].rows <= 32),
)
