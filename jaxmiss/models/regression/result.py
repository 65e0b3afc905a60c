"""The fit of a linear or logistic regression."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pandas as pd

from jaxmiss.kernels.em.stochastic import BURN_IN
from jaxmiss.models.contrasts import FormulaFit
from jaxmiss.models.hypotheses import Hypotheses
from jaxmiss.models.regression import comparison, prediction
from jaxmiss.models.regression.estimation import Estimation
from jaxmiss.models.significance import TestResult
from jaxmiss.report import figures, fit_plots
from jaxmiss.tables.frames import Columns, with_text_names


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Regression(FormulaFit):
    """`params` holds the coefficients, and `nobs` counts the rows with a response.

    `llf` is the joint log-likelihood of the response and the incomplete covariates. `conditional_llf` is that of
    the response given the observed covariates; `aic` and `bic` use it, so they compare fits with different covariates.
    """

    formula: str
    method: str
    conditional_llf: float
    _estimation: Estimation
    _raw: Any

    @cached_property
    def _hypotheses(self) -> Hypotheses:
        encoding = self._estimation.encoding
        return encoding.hypotheses(encoding.values, encoding.n)

    @property
    def _criterion_llf(self) -> float:
        return self.conditional_llf

    @property
    def iterations(self) -> int:
        """The optimiser's steps, or SAEM's sweeps."""
        return int(self._raw.iterations)

    @property
    def trace(self) -> pd.DataFrame:
        """The coefficients after each SAEM sweep."""
        if self.method != "saem":
            raise AttributeError("Only a fit by SAEM has a trace.")
        return pd.DataFrame(self._raw.trace[: self.iterations], columns=[*self.terms], copy=True).rename_axis("sweep")

    def predict(self, data: Any = None) -> pd.Series:
        """The response's mean in each row, averaged over its gaps, which any auxiliary values inform.

        By default the rows are those given to the fit, with NaN if those that it dropped cannot be predicted.
        """
        if data is None:
            means, index = prediction.own_rows(self._estimation, self._raw), self._estimation.request.frame.index
        else:
            frame = with_text_names(data)
            means, index = prediction.predict(self._estimation, self._raw, frame), frame.index
        return pd.Series(means, index, name="prediction")

    @property
    def fittedvalues(self) -> pd.Series:
        """`predict` in the rows whose response was used, and NaN in the others."""
        means = prediction.own_rows(self._estimation, self._raw, only_scored=True)
        return pd.Series(means, self._estimation.request.frame.index, name="fitted")

    @property
    def resid(self) -> pd.Series:
        return (self._estimation.request.y - self.fittedvalues).rename("residual")

    def lr_test(self, terms: Columns = None) -> TestResult:
        """The likelihood-ratio test that `terms` or single coefficients are zero; by default all the slopes."""
        return comparison.lr_test(self._estimation, self.llf, self.status, terms)

    def select(self, criterion: str = "bic", *, always: Columns = None) -> comparison.Selection:
        """Choose among the formula's terms by ``"bic"`` or ``"aic"``, keeping those in `always`.

        Candidates are fitted as a batch: all of them for up to ten terms, and otherwise stepwise from the full model.
        """
        return comparison.select_terms(self._estimation, criterion, always)

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | ({"sweeps": self.iterations} if self.method == "saem" else {})

    def _panels(self) -> dict[str, figures.Panel]:
        if self.method != "saem":
            return super()._panels()
        draws = (self.trace - self.params) / self.bse.fillna(self.trace.std())
        return super()._panels() | {"trace": partial(fit_plots.paths, draws=draws, burn_in=BURN_IN)}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearFit(Regression):
    """`scale` is the error variance, with the same small-sample factor as the covariance."""

    scale: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogisticFit(Regression):
    """`event` is the value of the response whose probability is modelled."""

    event: Any
