"""Whether chains have forgotten their start, from their traces (m, iterations, statistics, columns)."""

import numpy as np

FALSE_ALARMS = 0.002  # the chance that settled chains are said to have moved of late
NEGLIGIBLE = 0.25  # a bias, in standard deviations between chains


def _moved(trace: np.ndarray, sweeps: int, level: float) -> np.ndarray:
    """How far the chains moved together in the last `sweeps`; zero unless a t test at `level` finds that they did."""
    from scipy.special import stdtrit

    change = trace[:, -1] - trace[:, -1 - sweeps]
    error = -stdtrit(len(trace) - 1, level / 2) * change.std(0, ddof=1) / np.sqrt(len(trace))
    return np.abs(change.mean(0)) * (np.abs(change.mean(0)) > error)


def _memory(trace: np.ndarray) -> np.ndarray:
    """A lower bound for the share of a chain's deviation from the others that survives a sweep."""
    deviation = trace - trace.mean(0)
    before, after = deviation[:, :-1], deviation[:, 1:]
    slope = np.clip((before * after).sum((0, 1)) / ((before * before).sum((0, 1)) + 1e-300), 0, 0.99)
    pairs = (len(trace) - 1) * before.shape[1]
    return np.maximum(slope - 2 * np.sqrt((1 - slope**2) / pairs), 0)


def drifting(trace: np.ndarray) -> np.ndarray:
    """The columns whose chains still move together, or remember so much that part of their move is yet to come.

    R-hat cannot decide this for short chains: autocorrelation alone raises it, and chains that share a bias agree.
    """
    _, iterations, statistics, p = trace.shape
    if iterations < 2:
        return np.zeros(p, bool)
    floor = NEGLIGIBLE * trace[:, -1].std(0, ddof=1) + 1e-12 * np.abs(trace[:, -1]).max(0)
    lately = _moved(trace, max(1, iterations // 3), FALSE_ALARMS / (statistics * p))
    left = _memory(trace) ** (iterations - 1)
    return ((lately > 2 * floor) | (_moved(trace, iterations - 1, 0.01) * left / (1 - left) > floor)).any(0)


def rhat(trace: np.ndarray) -> np.ndarray:
    """Gelman and Rubin's potential scale reduction over the second half of the sweeps. NaN for a constant trace."""
    half = trace[:, trace.shape[1] // 2 :]
    if half.shape[1] < 2:
        return np.full(trace.shape[2:], np.nan)
    within, between = half.var(1, ddof=1).mean(0), half.mean(1).var(0, ddof=1)
    return np.sqrt(1 - 1 / half.shape[1] + between / np.where(within > 0, within, np.nan))
