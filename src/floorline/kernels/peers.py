"""The libraries that our kernels race, at the versions of the recorded runs, and how each gets its best setting.

Importing this loads no torch, so the command line can list them.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from floorline.kernels.case_types import Inputs, Peer, Prepared

TRIAL_CALLS = 7
TRIAL_FLUSH_BYTES = 2**27  # over twice a Hopper's L2


@dataclass(frozen=True)
class Library:
    package: str  # the module to import
    distribution: str  # pip's name for it
    version: str

    @property
    def requirement(self) -> str:
        return f"{self.distribution}=={self.version}"

    def peer(self, name: str, prepare: Callable[[Inputs], Prepared], **options: Any) -> Peer:
        """Make a peer that is skipped, with the way to get this library, where it is not installed."""
        from floorline.kernels.case_types import Peer

        install = f"tools/setup_peers.sh {self.distribution}"
        return Peer(name, prepare, self.package, self.distribution, install=install, **options)


DEEPGEMM = Library("deep_gemm", "sgl-deep-gemm", "0.1.4")
FA3 = Library("sgl_kernel", "sglang-kernel", "0.4.4")
FA4 = Library("flash_attn", "flash-attn-4", "4.0.0b36")
FLA = Library("fla", "fla-core", "0.6.2")
FLASHINFER = Library("flashinfer", "flashinfer-python", "0.7.8")
FLASHMLA = Library("flash_mla", "sgl-flash-mla", "1.0.0")
HUMMING = Library("humming", "humming-kernels", "0.1.12")
NATTEN = Library("natten", "natten", "0.21.7")
QUACK = Library("quack", "quack-kernels", "0.6.5")
SGLANG = Library("sglang", "sglang", "1.0.1")
TILELANG = Library("tilelang", "tilelang", "0.1.16")
TRITON_KERNELS = Library("triton_kernels", "sglang-kernel", FA3.version)  # that wheel has a copy, and PyPI no other
LIBRARIES = tuple(each for each in list(globals().values()) if isinstance(each, Library))


def _trial_us(prepared: Prepared) -> float:
    """Time a call roughly, from a graph and with a cold L2, as the benchmark will."""
    import torch

    graph, flush, times = torch.cuda.CUDAGraph(), torch.empty(TRIAL_FLUSH_BYTES // 4, device="cuda"), []
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        if prepared.reset:
            prepared.reset()
        prepared.call()
        stream.synchronize()
        graph.capture_begin()
        try:
            prepared.call()
        finally:
            graph.capture_end()
    for _ in range(TRIAL_CALLS):
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if prepared.reset:
            prepared.reset()
        flush.max()
        before.record()
        graph.replay()
        after.record()
        times.append((before, after))
    torch.cuda.synchronize()
    return 1e3 * statistics.median(before.elapsed_time(after) for before, after in times)


def fastest(settings: Iterable[Callable[[], Prepared]], measure: Callable[[Prepared], float] = _trial_us) -> Prepared:
    """Prepare a peer in each of several ways, and keep the fastest. A setting that raises is left out, unless all do.

    Each setting's call must be one that a CUDA graph can capture.
    """
    if len(settings := list(settings)) == 1:
        return settings[0]()
    best: tuple[float, Prepared] | None = None
    errors = []
    for setting in settings:
        try:
            prepared = setting()
            us = measure(prepared)
        except Exception as error:
            errors.append(error)
        else:
            if best is None or us < best[0]:
                best = us, prepared
    if best is None:
        raise errors[0]
    return best[1]
