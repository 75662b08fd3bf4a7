"""The GEMMs that ours races."""

import functools

import torch

from floorline.kernels.case_types import Inputs, Peer, Prepared
from floorline.kernels.peers import DEEPGEMM, QUACK, fastest

# quack's tile, its cluster, and whether its warpgroups take turns. Each setting compiles once, for every shape.
_QUACK_SETTINGS = ((128, 256, 2, 1, False), (128, 192, 2, 1, True), (128, 128, 1, 2, True))


def _cublas(inputs: Inputs) -> Prepared:
    a, b = inputs["A"], inputs["B"].t()
    return Prepared(lambda: torch.mm(a, b))


def _deepgemm(inputs: Inputs) -> Prepared:
    import deep_gemm

    a, b = inputs["A"], inputs["B"]
    out = a.new_empty(len(a), len(b))

    def call() -> torch.Tensor:
        deep_gemm.bf16_gemm_nt(a, b, out, compiled_dims="nk")
        return out

    return Prepared(call)


def _quack(inputs: Inputs) -> Prepared:
    from quack.gemm import gemm

    a, b = inputs["A"], inputs["B"]
    out = a.new_empty(len(a), len(b))

    def call(tile_m: int, tile_n: int, cluster_m: int, cluster_n: int, pingpong: bool) -> torch.Tensor:
        gemm(a, b, out, None, None, tile_m, tile_n, cluster_m, cluster_n, pingpong=pingpong)
        return out

    return fastest(functools.partial(Prepared, functools.partial(call, *setting)) for setting in _QUACK_SETTINGS)


PEERS = (
    Peer("cuBLAS", _cublas),
    DEEPGEMM.peer("DeepGEMM", _deepgemm, compiles=True, dtypes=("bfloat16",)),
    QUACK.peer("quack", _quack),
)
