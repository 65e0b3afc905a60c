"""Whether chains have forgotten their start, from their traces (m, iterations, statistics, columns)."""

import numpy as np

FALSE_ALARMS = 0.002  # the chance that settled chains are called drifting
NEGLIGIBLE = 0.5  # a drift below this many standard deviations between chains is let pass


def drifting(trace: np.ndarray) -> np.ndarray:
    """The columns in which the chains moved the same way over the last third of the sweeps.

    R-hat cannot decide this for short chains, since autocorrelation alone raises it. The chains are independent,
    so a t test of their changes is exact.
    """
    from scipy.special import stdtrit

    m, iterations, statistics, p = trace.shape
    if iterations < 2:
        return np.zeros(p, bool)
    change = trace[:, -1] - trace[:, -1 - max(1, iterations // 3)]
    error = -stdtrit(m - 1, FALSE_ALARMS / (2 * statistics * p)) * change.std(0, ddof=1) / np.sqrt(m)
    floor = NEGLIGIBLE * trace[:, -1].std(0, ddof=1) + 1e-12 * np.abs(trace[:, -1]).max(0)
    return (np.abs(change.mean(0)) > np.maximum(error, floor)).any(0)


def rhat(trace: np.ndarray) -> np.ndarray:
    """Gelman and Rubin's potential scale reduction over the second half of the sweeps. NaN for a constant trace."""
    half = trace[:, trace.shape[1] // 2 :]
    if half.shape[1] < 2:
        return np.full(trace.shape[2:], np.nan)
    within, between = half.var(1, ddof=1).mean(0), half.mean(1).var(0, ddof=1)
    return np.sqrt(1 - 1 / half.shape[1] + between / np.where(within > 0, within, np.nan))
