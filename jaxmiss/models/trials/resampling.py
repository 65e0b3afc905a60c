"""The bootstrap of an analysis by conditional means, which resamples the subjects of each arm."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.kernels.mixed.structures import Residual
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.status import Status, require
from jaxmiss.kernels.trials import refits, strategies
from jaxmiss.models.aliasing import kept_places
from jaxmiss.models.bootstrap import Resampler
from jaxmiss.models.trials.analysis import Analysis
from jaxmiss.models.trials.grid import padded
from jaxmiss.models.trials.imputer import Imputer


class _Settings(NamedTuple):
    model: refits.Mmrm
    events: strategies.Groups
    visit: Any
    design: Any
    transform: Any
    known: Any
    scale: Any
    by_arm: Any  # (N,): the subjects in the order of their arms
    start: Any  # (N,): where each one's arm begins there, and
    size: Any  # how many it has; zero for padding


def _counts(key: Array, _: Array, settings: _Settings) -> Array:
    place = settings.start + (jax.random.uniform(key, settings.size.shape) * settings.size).astype(int)
    return jnp.zeros(len(place)).at[settings.by_arm[place]].add(settings.size > 0)


@dataclass(frozen=True)
class _Reanalyse:
    structure: Residual

    def __call__(self, counts: Array, settings: _Settings) -> tuple[Array, Array]:
        parameters, status = refits.refit(self.structure, settings.model, refits.summarise(settings.model, counts))
        y = strategies.complete(settings.model, settings.events, parameters, settings.visit)
        weighted = settings.design * counts
        inverse, logdet = linalg.inverse(weighted @ settings.design.T)
        status = require(jnp.isfinite(logdet) & (inverse.max() < 1e8), Status.NOT_IDENTIFIED, status)
        return settings.transform @ inverse @ (weighted @ (settings.known + settings.scale * y)), status


def resampler(imputer: Imputer, events: strategies.Groups, analysis: Analysis, known: np.ndarray) -> Resampler:
    """`known` (N,) is the part of the response that no refit changes."""
    arm, keep = imputer.trial.arm_of, analysis.hypotheses.keep
    sizes = np.bincount(arm)
    strata = map(padded, (np.argsort(arm, kind="stable"), (sizes.cumsum() - sizes)[arm], sizes[arm]))
    design = padded(analysis.design), analysis.transform, padded(known), imputer.scale
    settings = _Settings(imputer.model, events, analysis.visit, *design, *strata)
    cells = imputer.cells() + len(events.group) * (len(imputer.model.features) + len(imputer.model.y)) ** 2
    take, counts = kept_places(keep), padded(np.ones(len(arm)))
    return Resampler(_Reanalyse(imputer.structure), counts, settings, len(arm), take, np.nan, cells, _counts)
