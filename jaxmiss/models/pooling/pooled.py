"""A fit pooled over imputations, with its contrasts and joint tests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError
from jaxmiss.kernels.missing import pooling
from jaxmiss.models.contrasts import FormulaFit, odds_ratios, wald
from jaxmiss.models.fit import Fit
from jaxmiss.models.hypotheses import Hypotheses
from jaxmiss.report import figures
from jaxmiss.tables.formula.design import Design
from jaxmiss.tables.formula.model_frame import Column

ESTIMATE_NOISE = 0.1  # the Monte Carlo error allowed in an estimate, in standard errors
ERROR_NOISE = 0.05  # and in a standard error, relative to itself


class _Terms(Hypotheses):
    """Hypotheses about coefficients of which only the names are known."""

    def type_three(self) -> Any:
        raise InputError("Tests by term and least-squares means need a jaxmiss formula. Use contrast or f_test.")

    def means(self, *_: Any, **__: Any) -> Any:
        return self.type_three()

    def estimable(self, matrix: np.ndarray) -> np.ndarray:
        return np.count_nonzero(matrix[:, ~self.keep], axis=1) == 0


def _between(estimates: np.ndarray) -> np.ndarray:
    return np.atleast_2d(np.cov((estimates - estimates[0]).T))


def _rules(estimates: np.ndarray, variances: np.ndarray, df: Any) -> pooling.Pooled:
    with np.errstate(all="ignore"):
        return pooling.rubin(estimates, np.broadcast_to(variances, estimates.shape), df, np)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PooledFit(FormulaFit):
    """Estimates pooled by Rubin's rules. `f_test` and `anova` use the D1 statistic."""

    _each: np.ndarray  # (m, k)
    _within: np.ndarray  # (k, k), or (k,) if only the variances are known
    _df_complete: np.ndarray  # (k,)
    _formula: Hypotheses | None = None
    _fits: Sequence[FormulaFit] = ()  # the fits themselves, if each contrast has degrees of freedom of its own
    _components: pd.DataFrame | None = None

    @classmethod
    def of(cls, terms: Sequence[Any], each: np.ndarray, within: np.ndarray, df: Any, **fields: Any) -> "PooledFit":
        m, result = len(each), _rules(each, within if within.ndim == 1 else np.diagonal(within), df)
        fields.setdefault("title", f"Pooled over {m} imputations by Rubin's rules")
        fields.setdefault("status", "ok")
        return cls(
            **fields,
            terms=tuple(map(str, terms)),
            _estimates=result.estimate,
            _covariance=result.total if within.ndim == 1 else within + (1 + 1 / m) * _between(each),
            _df=result.df,
            _columns={name: getattr(result, name) for name in ("within", "between", "fmi", "mc_error")},
            _each=each,
            _within=within,
            _df_complete=np.broadcast_to(df, len(terms)).astype(float),
        )

    @property
    def m(self) -> int:
        return len(self._each)

    @property
    def estimates(self) -> pd.DataFrame:
        """The estimates in each imputation."""
        return pd.DataFrame(self._each, columns=list(self.terms), copy=True).rename_axis("imputation")

    @property
    def imputations_needed(self) -> int:
        """The m at which every estimate's Monte Carlo error is 10% of its standard error, and that one's own is 5%."""
        with np.errstate(all="ignore"):
            between = np.nan_to_num(self._columns["between"])
            share = np.max(np.nan_to_num(between / (self._columns["within"] + between)))
        return max(2, math.ceil(share / ESTIMATE_NOISE**2), math.ceil(1 + (share / ERROR_NOISE) ** 2 / 2))

    @property
    def components(self) -> pd.DataFrame:
        """A mixed or Bayesian model's other parameters, such as its variances, averaged over the imputations."""
        if self._components is None:
            raise AttributeError("Only a pooled mixed or Bayesian model has components.")
        return self._components.copy()

    def odds_ratios(self, alpha: float = 0.05) -> pd.DataFrame:
        """Each coefficient's odds ratio with its interval, p-value and fraction of missing information."""
        return odds_ratios(self, self.tidy(alpha), ["fmi"])

    @property
    def _hypotheses(self) -> Hypotheses:
        if self._formula is not None:
            return self._formula
        if (
            self._within.ndim == 1
            or np.isnan(self._within[np.isfinite(self._errors())][:, np.isfinite(self._errors())]).any()
        ):
            raise InputError(
                "Contrasts and joint tests need each imputation's covariance matrix, not only its variances."
            )
        columns = [Column(term, term, frozenset()) for term in self.terms]
        return _Terms(Design((), ()), None, columns, np.isfinite(self._errors()), {}, {}, 0)

    def _functions(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Their estimates in each imputation, their mean covariance, and their complete-data degrees of freedom."""
        if self._fits:
            each, within, df = zip(*(fit._combine(matrix) for fit in self._fits), strict=True)
            return np.array(each), np.mean(within, 0), np.mean(df, 0)
        keep = self._hypotheses.keep
        df = np.where(matrix != 0, self._df_complete[keep], np.inf).min(1)
        return self._each[:, keep] @ matrix.T, matrix @ self._within[np.ix_(keep, keep)] @ matrix.T, df

    def _combine(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        each, within, df = self._functions(matrix)
        result = _rules(each, np.diagonal(within), df)
        return result.estimate, within + (1 + 1 / self.m) * _between(each), result.df

    def _joint(self, matrix: np.ndarray) -> tuple[float, float]:
        """D1 (Li, Raghunathan and Rubin, 1991), which takes the between covariance as proportional to the within."""
        (each, within, df), k = self._functions(matrix), len(matrix)
        if self._fits:
            df = np.mean([fit._joint(matrix)[1] for fit in self._fits], keepdims=True)
        spread = np.sum([wald(deviation, within) for deviation in each - each.mean(0)]) / (self.m - 1)
        increase = (1 + 1 / self.m) * spread / k
        return wald(each.mean(0), within) / (k * (1 + increase)), pooling.joint_df(
            k, self.m, increase, float(np.min(df))
        )

    def _facts(self) -> dict[str, Any]:
        return {"rows": self.nobs, "imputations advised": self.imputations_needed}

    def _table(self) -> pd.DataFrame:
        return super()._table().drop(columns=["within", "between"])

    def _more_tables(self) -> dict[str, pd.DataFrame]:
        return {} if self._components is None else {"Components": self.components}

    def _forest(self) -> figures.Panel:
        return super()._forest() if "Intercept" in self.terms else Fit._forest(self)
