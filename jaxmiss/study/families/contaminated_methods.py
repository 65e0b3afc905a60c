"""The study methods for contaminated data: the posterior, and its mode."""

from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from jaxmiss.errors import InputError
from jaxmiss.kernels.bayes.mode import posterior_mode
from jaxmiss.kernels.bayes.problem import Data, Model, Priors, bayes_problem
from jaxmiss.kernels.bayes.sampler import gibbs
from jaxmiss.kernels.estimands import Estimates
from jaxmiss.models.bayes.options import check_has_mode, model_and_priors
from jaxmiss.study.families.contaminated import Contaminated
from jaxmiss.study.method import Design, Method, Sample

MOST_EFFECTS = 1_000_000  # drawn values of group effects that a chain keeps
Pair = Annotated[tuple[float, float], Field(strict=False)]


class _Robust(Method):
    """The options are those of ``jm.bayes``."""

    errors: str = "eh"
    gamma: float | str | None = None
    df: float | str | None = None
    s: float | None = None
    prior: str = "flat"
    scale: float | None = None
    prior_sd: float = 2.5
    sigma_prior: Pair | None = None
    s_prior: Pair = (1.0, 1.0)
    gamma_prior: Pair = (100.0, 100.0)

    def choices(self) -> tuple[Model, Priors]:
        return model_and_priors(**self.model_dump(include=set(_Robust.model_fields)))

    def check(self, design: Design) -> Model:
        """Refuse bad options before anything compiles."""
        model, coefficients = self.choices()[0], design.estimands.response + 1
        if model.prior == "flat" and design.n <= coefficients:
            raise InputError(
                f"Under a flat prior, {self.name} needs data.n above the {coefficients} coefficients, not {design.n}. "
                "Raise it, or give the method prior = 'normal'."
            )
        return model

    def problem(self, rows: Array, design: Design, complete_cases: bool) -> tuple[Model, Data, Priors]:
        targets, (model, priors) = design.estimands, self.choices()
        assert isinstance(targets, Contaminated)
        x, y = rows[:, : targets.response], rows[:, targets.response]
        incomplete = tuple(j for j in design.amputed if j != targets.response)
        if complete_cases and incomplete:
            x, y, incomplete = jnp.nan_to_num(x), jnp.where(jnp.isnan(x).any(1), jnp.nan, y), ()
        group = rows[:, targets.response + 1].astype(int) if targets.groups else None
        options: dict[str, Any] = {"errors": model.errors, "estimate_tail": model.estimate_tail, "prior": model.prior}
        return *bayes_problem(x, y, group, targets.groups, incomplete, **options), priors


class Bayes(_Robust):
    name = "bayes"
    families = ("contaminated", "grouped contaminated")
    complete_cases: bool = False
    chains: Annotated[int, Field(ge=1, le=64)] = 1
    warmup: Annotated[int, Field(ge=100, le=100_000)] = 500
    draws: Annotated[int, Field(ge=20, le=100_000)] = 1000

    def terms(self, design: Design) -> None:
        self.check(design)

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        model, data, priors = self.problem(sample.observed, design, self.complete_cases)
        lengths = self.model_dump(include={"chains", "warmup", "draws"})
        thin = -(-sum(g.size for g in model.groups) * (self.warmup + self.draws) // MOST_EFFECTS)
        found = gibbs(key, model, data, priors, **lengths, thin=thin)
        draws = jnp.dstack([found.draws.beta, found.draws.sigma])
        if model.groups:
            count, n, groups = len(design.estimands.links) - draws.shape[-1] - 1, design.n, model.groups[0].size
            truth = sample.complete[-(-np.arange(count) * n // groups), -1]  # from each group's first row
            errors = jnp.repeat(found.snapshots.groups[0][:, :, 0, :count], thin, axis=1)[:, : self.draws] - truth
            draws = jnp.dstack([draws, jnp.sqrt(found.draws.covariances[0][..., 0]), errors])
        draws = draws.reshape(-1, draws.shape[-1]).T
        return Estimates(draws.mean(1), draws.std(1, ddof=1), jnp.inf, found.status, draws)

    def cells(self, design: Design) -> int:
        gaps = 2 * len(design.amputed) ** 2
        return design.n * self.chains * (4 * design.p + gaps + 30) + self.chains * self.draws * design.p


class BayesMode(_Robust):
    """Of the complete cases."""

    name = "bayes_mode"
    families = ("contaminated",)

    def terms(self, design: Design) -> list[str]:
        check_has_mode(self.check(design))
        return design.estimands.names([])[:-1]

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        model, data, priors = self.problem(sample.observed, design, True)
        found = posterior_mode(model, data, priors)
        df = jnp.maximum((~jnp.isnan(data.y)).sum() - len(found.beta), 1.0)
        return Estimates(found.beta, jnp.sqrt(jnp.diagonal(found.cov)), df, found.status)
