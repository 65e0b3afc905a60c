"""Posterior predictions for any rows, from the chains' snapshots."""

from collections.abc import Iterator

import jax
import numpy as np
import pandas as pd

from jaxmiss.batch.replicates import stream
from jaxmiss.kernels.bayes import eh, gaps
from jaxmiss.models.bayes.encoding import Encoded
from jaxmiss.models.bayes.posterior import Run
from jaxmiss.tables.frames import pad_rows

ROWS_AT_ONCE = 2048
GAPPY_ROWS_AT_ONCE = 256
DRAWS = 4000  # of a new response, per row


def _owner(encoded: Encoded, frame: pd.DataFrame) -> np.ndarray:
    """Each row's group, in the grouping that shares incomplete covariates."""
    shared = encoded.model.shared
    return encoded.factors[shared.grouping].grouping.find(frame) if shared else np.zeros(len(frame), int)


def predictable(encoded: Encoded, frame: pd.DataFrame) -> np.ndarray:
    """The rows whose only gaps are in groups, and in covariates that the fit has a model of."""
    fixed, formula = encoded.fixed, encoded.formula
    needed = [name for name in formula.covariates if name not in fixed.covariates or name in fixed.needed]
    needed = [name for name in needed if name not in fixed.incomplete]
    needed += [name for place in encoded.places for name in place.names]
    known = frame[encoded.shared].notna().all(axis=1).to_numpy() | (_owner(encoded, frame) >= 0)
    return known & frame[list(dict.fromkeys(needed))].notna().all(axis=1).to_numpy()


def _latent(encoded: Encoded, run: Run, rows: pd.DataFrame, gappy: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each snapshot, the mean (snapshots, n) of the rows' expected response, and its variance."""
    fixed, snapshots, n = encoded.fixed, run.snapshots, len(rows)
    columns, drawn = fixed.read(rows), snapshots.parameters
    matrix = fixed.matrix(columns, n)
    offset, slopes = encoded.other_columns(rows, matrix)
    if gappy:
        model, group = encoded.model, pad_rows(_owner(encoded, rows), 0)
        inputs = fixed.data(columns, np.zeros(n)), run.basis, group, snapshots.covariates
        matrix = np.asarray(gaps.impute(stream("gaps"), model.covariates, model.shared, *inputs))[..., :n]
    mean = offset + (np.einsum("dk,dkn->dn", drawn.beta, matrix) if gappy else drawn.beta @ matrix)
    variance = np.zeros_like(mean)
    for factor, z, effects, cov in zip(encoded.factors, slopes, snapshots.groups, drawn.covariances, strict=True):
        sources, group = np.array(encoded.sources(factor)), factor.grouping.find(rows)
        z = np.broadcast_to(np.where(sources[:, None] >= 0, matrix[..., sources, :], z), (len(mean), *z.shape))
        mean += (z * effects[:, :, group]).sum(1) * (group >= 0)
        variance[:, group < 0] += (z[..., group < 0] * (cov @ z[..., group < 0])).sum(1)
    for place, values, parameters in zip(encoded.places, snapshots.processes, drawn.processes, strict=True):
        where, values = place.read(rows), values[:, : place.count]
        site = pd.MultiIndex.from_arrays(place.sites.T).get_indexer(pd.MultiIndex.from_arrays(where.T))
        mean += values[:, site] * (site >= 0)
        if (site < 0).any():
            extended = place.extend(values, np.asarray(parameters), where[site < 0])
            mean[:, site < 0] += extended[0]
            variance[:, site < 0] += extended[1]
    return mean, variance


def _chunks(encoded: Encoded, run: Run, frame: pd.DataFrame) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The positions of some rows, with their `_latent`."""
    gappy = frame[encoded.fixed.incomplete].isna().any(axis=1).to_numpy()
    for kind, size in ((False, ROWS_AT_ONCE), (True, GAPPY_ROWS_AT_ONCE)):
        positions = np.flatnonzero(gappy == kind)
        for start in range(0, len(positions), size):
            own = positions[start : start + size]
            yield own, *_latent(encoded, run, frame.iloc[own], kind)


def means(encoded: Encoded, run: Run, frame: pd.DataFrame) -> np.ndarray:
    result = np.empty(len(frame))
    for positions, mean, _ in _chunks(encoded, run, frame):
        result[positions] = mean.mean(0)
    return result


def _errors(encoded: Encoded, run: Run, kind: str, rng: np.random.Generator) -> np.ndarray:
    """DRAWS evenly spaced quantiles of sigma times an error, in random order."""
    drawn, errors, spare = run.snapshots.parameters, encoded.model.errors, 100
    which = rng.integers(len(drawn.sigma), size=DRAWS * spare)
    if errors == "eh" and kind == "mixture":
        sign, log_size = eh.draw_log(jax.random.key(0), which.shape, drawn.share[which], drawn.tail[which])
        sample = np.asarray(sign) * np.exp(np.minimum(log_size, 460))
    else:
        sample = rng.standard_t(drawn.tail[which]) if errors in ("t", "cauchy") else rng.normal(size=len(which))
    half = np.sort(np.abs(drawn.sigma[which] * sample))[spare :: 2 * spare]
    return rng.permutation(np.r_[half, -half]) * (kind != "mean")


def intervals(encoded: Encoded, run: Run, frame: pd.DataFrame, alpha: float, kind: str) -> np.ndarray:
    """(3, n): the predictions and their limits."""
    from scipy.special import ndtri

    rng, result = np.random.default_rng(0), np.empty((3, len(frame)))
    errors, normals = _errors(encoded, run, kind, rng), rng.permutation(ndtri((np.arange(DRAWS) + 0.5) / DRAWS))
    which = np.arange(DRAWS) % len(run.snapshots.parameters.sigma)
    for positions, mean, variance in _chunks(encoded, run, frame):
        sample = mean.T.take(which, 1) + errors
        if variance.any():
            sample += np.sqrt(variance).T.take(which, 1) * normals
        limits = np.quantile(sample, [alpha / 2, 1 - alpha / 2], axis=1, method="hazen", overwrite_input=True)
        result[:, positions] = mean.mean(0), *limits
    return result
