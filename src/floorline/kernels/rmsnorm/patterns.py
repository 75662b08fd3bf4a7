"""The PyTorch code that `rmsnorm` replaces."""

from floorline.kernels.pattern_types import Pattern

_EXTRAS = {"weight offset": "with weight_offset=1"}

PATTERNS = (
    Pattern("rmsnorm", "rms_norm(x)", extras=_EXTRAS),
    Pattern("rmsnorm", "rms_norm(add(x, residual))", extras=_EXTRAS, returns=("add",)),
)
