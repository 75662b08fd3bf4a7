"""A GPU's ceilings without the GPU: from a recorded run of it, or from its datasheet."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from floorline.hardware.datasheet import Gpu, find_gpu
from floorline.hardware.floor import Ceilings
from floorline.results.record import Record

# No datasheet gives the time to start a kernel and fetch a first byte. An H100's cold read curve has 1.2 to 1.5 us.
ASSUMED_LATENCY_US = 1.5


@dataclass(frozen=True)
class Given:
    """Figures that a user gives in place of a GPU's own."""

    latency_us: float | None = None
    bandwidth: float | None = None
    cache_bytes: float | None = None
    peak_flops: float | None = None  # for whichever operand type the work has


def measured(records: Iterable[Record]) -> tuple[float, float] | None:
    """(latency in us, bytes per second). Medians, because a run's definitions may be measured at different times."""
    floors = [floor for record in records if (floor := record.floorline.floor) and floor.bandwidth]
    if not floors:
        return None
    return statistics.median_low(f.latency_us for f in floors), statistics.median_low(f.bandwidth for f in floors)


def ceilings_of(gpu: Gpu, records: Iterable[Record], given: Given) -> tuple[Ceilings, dict[str, str]]:
    """The ceilings, and where each of their fields comes from. Records of other devices are passed over."""
    figures = {
        "latency_us": (ASSUMED_LATENCY_US, "assumed"),
        "bandwidth": (gpu.bandwidth, "datasheet"),
        "cache_bytes": (gpu.l2_bytes, "datasheet"),
        "peak_flops": (0.0, "datasheet"),
    }
    if found := measured(record for record in records if find_gpu(record.hardware) is gpu):
        figures |= {"latency_us": (found[0], "recorded run"), "bandwidth": (found[1], "recorded run")}
    figures |= {name: (value, "given") for name, value in vars(given).items() if value is not None}
    latency_us, bandwidth, cache_bytes, peak = (value for value, _ in figures.values())
    peaks = {"fp32": peak} if peak else gpu.peak_flops  # every other type falls back on fp32's
    return Ceilings(latency_us, bandwidth, int(cache_bytes), peaks), {name: s for name, (_, s) in figures.items()}
