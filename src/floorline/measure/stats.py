"""Summaries of timing samples."""

import math
from collections.abc import Sequence

import numpy as np

QUANTILES = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0)
BLOCK_ERROR = 0.01  # of one sustained block's mean; on an H100, 280 blocks lay within 0.8% of their medians
ROUGH_BLOCK_ERROR = 0.08  # of a tenth of a block, which sees only a part of the clock's wandering
PLACEMENT_ERROR = 0.02  # between processes, whose tensors lie elsewhere; a kernel has differed from itself by 1.6%


def quantiles(samples: Sequence[float]) -> list[float]:
    return [float(value) for value in np.quantile(samples, QUANTILES)]


def median_interval(samples: Sequence[float], resolution: float = 0.0) -> tuple[float, float]:
    """Return a 95% percentile bootstrap interval for the median. The same samples always give the same one.

    It reaches at least one tick of the timer to each side: a hundred equal readings still hide what lies between ticks.
    """
    from scipy.stats import bootstrap

    low = high = median = float(np.median(samples))
    if min(samples) < max(samples):
        low, high = bootstrap((samples,), np.median, n_resamples=1000, method="percentile", rng=0).confidence_interval
    return max(0.0, min(float(low), median - resolution)), max(float(high), median + resolution)


def is_tight(samples: Sequence[float], half_width: float, resolution: float = 0.0) -> bool:
    """Return whether the median is known to within a fraction `half_width` of itself, or to the timer's resolution.

    Uses the order statistics' 95% interval, which is cheap enough to ask after every round.
    """
    ordered, middle, reach = sorted(samples), len(samples) // 2, math.ceil(0.98 * math.sqrt(len(samples)))
    if middle + reach >= len(ordered):
        return False
    return ordered[middle + reach] - ordered[middle - reach] <= max(2 * half_width * ordered[middle], resolution)
