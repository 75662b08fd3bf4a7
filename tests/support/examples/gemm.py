from floorline import ops
from support.examples.example import Example
from support.kernels import DEVICE, inputs_of

GEMM = "dense_gemm_bf16_nt_n4096_k4096"


def _gemm(n, k):
    return lambda length, seed, device: inputs_of(GEMM, seed, device, M=length, N=n, K=k)


def _with_addends(length, seed, device):
    addends = _gemm(1, 200)(length, seed + 1, device)
    return _gemm(200, 328)(length, seed, device) | {"bias": addends["B"][0], "residual": addends["A"]}


def _example(name, build, length=5):
    return Example(name, ops.gemm, GEMM, build, length=length, lenient=(("A", "shape"),))


EXAMPLES = (
    _example("gemm", _gemm(200, 328), length=70),
    _example("gemm-unaligned", _gemm(51, 77), length=70),
    _example("gemm-split", _gemm(40, 8200)),
    # On an H100, the cluster kernel with several tiles for each SM.
    _example("gemm-waves", _gemm(2040, 1032), length=4170 if DEVICE.type == "cuda" else 9),
    _example("gemm-addends", _with_addends),
)
