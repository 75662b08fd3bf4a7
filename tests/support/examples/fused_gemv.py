from floorline import ops
from support.examples.example import Example
from support.kernels import inputs_of

NORM, GATED = "rmsnorm_gemv_n14336_k4096", "swiglu_gemv_n14336_k4096"


def _product(definition, n, k):
    return lambda length, seed, device: inputs_of(definition, seed, device, M=length, N=n, K=k)


EXAMPLES = (
    Example("rmsnorm_gemv", ops.rmsnorm_gemv, NORM, _product(NORM, 80, 272)),
    Example("swiglu_gemv", ops.swiglu_gemv, GATED, _product(GATED, 80, 272)),
)
