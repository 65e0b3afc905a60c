"""The fits that ``jm.bayes`` returns."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_between, check_choice, listing
from jaxmiss.extras import optional
from jaxmiss.models.bayes import prediction
from jaxmiss.models.bayes.encoding import Encoded
from jaxmiss.models.bayes.places import Space, Time
from jaxmiss.models.bayes.posterior import Mixing, Run
from jaxmiss.models.contrasts import FormulaFit
from jaxmiss.models.hypotheses import Hypotheses, categories
from jaxmiss.report import bayes_plots, figures
from jaxmiss.tables.frames import Columns, kind, select, with_text_names

INTERVALS = {"non_outlying": "non-outlying row", "mixture": "any row", "mean": "mean"}


def summarise(draws: np.ndarray, index: Any, alpha: float = 0.05) -> pd.DataFrame:
    """The posterior mean, standard deviation and central interval of each column of `draws`."""
    low, high = np.quantile(draws, [check_between("alpha", alpha, 0, 1) / 2, 1 - alpha / 2], axis=0)
    columns = {"estimate": draws.mean(0), "std_error": draws.std(0, ddof=1), "conf_low": low, "conf_high": high}
    return pd.DataFrame(columns, index=index)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RobustFit(FormulaFit):
    """What the posterior and its mode have in common. `params` holds the regression coefficients."""

    formula: str
    errors: str
    _encoded: Encoded
    _outlying: np.ndarray  # of the rows used
    _fitted: np.ndarray

    @property
    def _hypotheses(self) -> Hypotheses:
        encoded, fixed = self._encoded, self._encoded.fixed
        return replace(fixed.hypotheses(fixed.values, fixed.n), keep=encoded.keep)

    def _per_row(self, values: np.ndarray, name: str) -> pd.Series:
        encoded, whole = self._encoded, np.full(len(self._encoded.frame), np.nan)
        whole[encoded.used] = np.where(np.isnan(encoded.y), np.nan, values[: encoded.n])
        return pd.Series(whole, index=encoded.frame.index, name=name)

    @property
    def outlier_probability(self) -> pd.Series:
        """For EH errors, that of the heavy component; for others, of an error beyond 3 sigma. NaN in unused rows."""
        return self._per_row(self._outlying, "outlier_probability")

    @property
    def fittedvalues(self) -> pd.Series:
        """Each row's expected response. Unlike `predict`, it lets the row's own response inform its gaps."""
        return self._per_row(self._fitted[: self._encoded.n] + self._encoded.offset, "fitted")

    @property
    def resid(self) -> pd.Series:
        return (self._encoded.response - self.fittedvalues).rename("residual")

    def _rows(self, data: Any, width: int, predict: Callable[[pd.DataFrame], Any]) -> tuple[np.ndarray, pd.Index]:
        """`predict` on `data`, or on those of the fit's own rows that allow it."""
        encoded = self._encoded
        frame = encoded.frame if data is None else with_text_names(data)
        needed = [*encoded.formula.covariates, *(name for place in encoded.places for name in place.names)]
        select(frame.columns, list(dict.fromkeys(needed)) or None)
        possible, values = prediction.predictable(encoded, frame), np.full((width, len(frame)), np.nan)
        if data is not None:
            if not possible.all():
                names = [name for name in dict.fromkeys(needed) if frame.loc[~possible, name].isna().any()]
                raise InputError(
                    f"Row {frame.index[~possible].tolist()[0]!r} has gaps that the fit has no model of, among "
                    f"{listing(names)}. Fill them."
                )
            return predict(frame), frame.index
        values[:, encoded.used] = predict(frame.loc[encoded.used])
        rest = possible & ~encoded.used
        for name in categories(encoded.fixed.design):  # rows without a response may hold levels that the fit never saw
            rest &= (frame[name].isin(frame.loc[encoded.used, name]) | frame[name].isna()).to_numpy()
        if rest.any():
            with suppress(InputError):  # or values outside a term's domain
                values[:, rest] = predict(frame.loc[rest])
        return values, frame.index

    def _means(self, frame: pd.DataFrame) -> np.ndarray:
        fixed = self._encoded.fixed
        matrix = fixed.matrix(fixed.read(frame), len(frame))
        return np.nan_to_num(self._estimates) @ matrix + self._encoded.other_columns(frame, matrix)[0]

    def predict(self, data: Any = None) -> pd.Series:
        """The expected response, averaged over each row's gaps. A group that the fit never saw has effect zero.

        By default the rows are those given to the fit, with or without a response.
        """
        values, index = self._rows(data, 1, self._means)
        return pd.Series(values.ravel(), index=index, name="prediction")

    def _band(self, frame: pd.DataFrame) -> pd.DataFrame:
        return self.predict(frame).to_frame()

    def _fit_panel(self) -> figures.Panel:
        """The response against time, or the only covariate, or else the fitted values."""
        encoded, chance = self._encoded, self.outlier_probability.to_numpy()
        frame, covariates = encoded.frame, encoded.formula.covariates
        y = pd.Series(encoded.response, name=encoded.formula.fixed.response_text)
        if [place.kind for place in encoded.places] == ["level"] and not encoded.factors:
            place = encoded.places[0]
            times, band = place.read(frame)[:, 0], self._band(None)
            x = pd.to_datetime(times, unit="D") if getattr(place, "dated", False) else times
            x = pd.Series(x, name=place.names[0])
            return partial(bayes_plots.curve, x=x, y=y, chance=chance, band=band.set_axis(x).sort_index())
        if len(covariates) == 1 and kind(frame[covariates[0]]) == "number" and not encoded.places + encoded.factors:
            x = frame[covariates[0]].astype(float)
            if len(used := x[encoded.used].dropna().unique()) > 2:
                grid = pd.DataFrame({x.name: np.unique(np.quantile(used, np.linspace(0, 1, 200), method="nearest"))})
                band = self._band(grid).set_axis(grid[x.name])
                return partial(bayes_plots.curve, x=x, y=y, chance=chance, band=band)
        x = self.fittedvalues.rename("Fitted value")
        line = pd.DataFrame({"prediction": [x.min(), x.max()]}, index=[x.min(), x.max()])
        return partial(bayes_plots.curve, x=x, y=y, chance=chance, band=line)

    def _panels(self) -> dict[str, figures.Panel]:
        outliers = partial(bayes_plots.outliers, chance=self.outlier_probability)
        return {"fit": self._fit_panel(), "outliers": outliers, **super()._panels()}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModeFit(RobustFit):
    """The posterior mode, with an M-estimator's standard errors. `llf` is the log-likelihood there."""

    iterations: int
    _components: dict[str, float]

    @property
    def components(self) -> pd.DataFrame:
        """sigma and s."""
        return pd.Series(self._components, name="estimate").rename_axis("component").to_frame()

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | self._components


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BayesFit(RobustFit):
    """`params` and `bse` are posterior means and standard deviations, and intervals are central posterior ones."""

    _run: Run

    @property
    def _beta(self) -> np.ndarray:
        return np.where(self._encoded.keep, self._run.beta.reshape(-1, len(self.terms)), np.nan)

    @property
    def _names(self) -> list[str]:
        """Of the coefficients, then the components, which give way to a coefficient of the same name."""
        return [*self.terms, *(f"{name}[model]" if name in self.terms else name for name in self._run.draws)]

    def _pvalues(self) -> np.ndarray:
        """Twice the posterior probability of the less likely sign, and never less than the draws can resolve."""
        fewer = np.minimum((self._beta > 0).sum(0), (self._beta < 0).sum(0))
        return np.where(self._encoded.keep, np.minimum(2 * (fewer + 1) / (len(self._beta) + 1), 1), np.nan)

    def _interval(self, alpha: float) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.quantile(self._beta, [alpha / 2, 1 - alpha / 2], axis=0)
        return low, high

    @property
    def components(self) -> pd.DataFrame:
        """The other parameters: sigma, s, the tail's, and the latent effects' scales."""
        run = self._run
        draws = np.column_stack([values.ravel() for values in run.draws.values()])
        mixing = {name: values[len(self.terms) :] for name, values in zip(Mixing._fields, run.mixing, strict=True)}
        return summarise(draws, pd.Index(self._names[len(self.terms) :], name="component")).assign(
            median=np.median(draws, 0), **mixing
        )

    @property
    def draws(self) -> pd.DataFrame:
        """The coefficients and components after each sweep, indexed by chain and draw."""
        index = pd.MultiIndex.from_product(map(range, self._run.beta.shape[:2]), names=["chain", "draw"])
        values = np.column_stack([self._beta, *(values.ravel() for values in self._run.draws.values())])
        return pd.DataFrame(values, index=index, columns=self._names)

    @property
    def groups(self) -> dict[str, int]:
        """The number of groups of each grouping."""
        return {factor.grouping.name: factor.grouping.count for factor in self._encoded.factors}

    def effect_intervals(self, grouping: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """The posterior of each group's random effects. `grouping` defaults to the formula's first."""
        names = list(self.groups)
        if not names:
            raise InputError("This fit has no random effects. Add some to the formula, as in (1 | id).")
        check_choice("grouping", grouping or names[0], names)
        which = names.index(grouping or names[0])
        factor, effects = self._encoded.factors[which], self._run.snapshots.groups[which]
        groups = factor.grouping.levels
        draws = effects[:, :, : len(groups)].transpose(0, 2, 1).reshape(len(effects), -1)
        table = summarise(draws, groups.repeat(len(factor.names)), alpha)
        return table.set_index(pd.Index(factor.names * len(groups), name="term"), append=True)

    def random_effects(self, grouping: str | None = None) -> pd.DataFrame:
        """Their posterior means, with a row per group and a column per effect."""
        means = self.effect_intervals(grouping)["estimate"]
        terms = means.index.unique("term")
        groups = means.index.droplevel("term")[:: len(terms)]
        return pd.DataFrame(means.to_numpy().reshape(-1, len(terms)), groups, list(terms), copy=True)

    def _process(self, wanted: type) -> tuple[Any, np.ndarray, np.ndarray]:
        """Its sites, and each snapshot's values there and parameters."""
        snapshots = self._run.snapshots
        for j, place in enumerate(self._encoded.places):
            if isinstance(place, wanted):
                return place, snapshots.processes[j][:, : place.count], snapshots.parameters.processes[j]
        argument = "time" if wanted is Time else "spatial"
        raise InputError(f"This fit has no such effect. Give jm.bayes its {argument} argument.")

    def spatial_effect(self, alpha: float = 0.05) -> pd.DataFrame:
        """The spatial effect at each place of the rows used. `predict` reaches other places."""
        place, values, _ = self._process(Space)
        return summarise(values, place.labels(), alpha)

    def level(self, alpha: float = 0.05) -> pd.DataFrame:
        """The level at each time in the data, with or without a response. It includes the intercept."""
        place, values, parameters = self._process(Time)
        given = self._encoded.frame[place.names].dropna()
        times, first = np.unique(place.read(given), axis=0, return_index=True)
        mean, variance = place.extend(values, parameters, times)
        noise = np.sqrt(variance) * np.random.default_rng(0).normal(size=(len(mean), 1))
        start = self._run.snapshots.parameters.beta[:, :1] * self._encoded.model.intercept
        return summarise(start + mean + noise - noise.mean(0), pd.Index(given.iloc[first, 0]), alpha)

    def _means(self, frame: pd.DataFrame) -> np.ndarray:
        return prediction.means(self._encoded, self._run, frame)

    def predict(self, data: Any = None, *, interval: str | None = None, alpha: float = 0.05) -> Any:
        """The expected response, averaged over each row's gaps. A group that the fit never saw has effect zero.

        With `interval` the result is a frame, as for a mixed model: ``"confidence"`` bounds the mean, and
        ``"prediction"`` a new response that is not an outlier.
        """
        check_choice("interval", interval, (None, "confidence", "prediction"))
        if interval is None:
            return super().predict(data)
        table = self.predict_interval(data, alpha, "mean" if interval == "confidence" else "non_outlying")
        return table.drop(columns="interval").rename(columns={"low": "conf_low", "high": "conf_high"})

    def predict_interval(self, data: Any = None, alpha: float = 0.05, kind: str = "non_outlying") -> pd.DataFrame:
        """`predict` with posterior predictive limits, and a column `interval` that says what they are for.

        With EH errors they are for a row that is not an outlier, unless `kind` is ``"mixture"``; other errors have
        no such distinction. ``"mean"`` gives the expected response's limits.
        """
        check_choice("kind", kind, INTERVALS)
        encoded, alpha = self._encoded, check_between("alpha", alpha, 0.001 - 1e-12, 1)
        values, index = self._rows(data, 3, lambda rows: prediction.intervals(encoded, self._run, rows, alpha, kind))
        label = INTERVALS["mixture" if kind == "non_outlying" and self.errors != "eh" else kind]
        table = pd.DataFrame(values.T, index=index, columns=["prediction", "low", "high"])
        return table.assign(interval=f"{100 * (1 - alpha):g}%, {label}")

    def bootstrap(self, n: int = 1000, seed: int = 0, *, progress: bool | None = None) -> pd.DataFrame:
        """The posterior means of a short chain on each of `n` resamples of the rows."""
        if self._resampler is None:
            raise InputError("Rows that share a latent effect cannot be resampled. Use the posterior's .draws.")
        return super().bootstrap(n, seed, progress=progress)

    def to_arviz(self) -> Any:
        """The draws and the observed response, as ArviZ's ``InferenceData`` (from ArviZ 1 on, a ``DataTree``)."""
        arviz = optional("arviz", "arviz", "to_arviz")
        encoded = self._encoded
        groups = {
            "posterior": {"beta": self._run.beta[..., encoded.keep]}
            | {name.replace("/", "_"): values.copy() for name, values in self._run.draws.items()},
            "observed_data": {"y": encoded.response[self.outlier_probability.notna().to_numpy()]},
        }
        names = {"coords": {"term": np.array(self.terms)[encoded.keep]}, "dims": {"beta": ["term"], "y": ["row"]}}
        old = arviz.__version__.startswith("0.")
        return arviz.from_dict(**groups, **names) if old else arviz.from_dict(groups, **names)

    def _facts(self) -> dict[str, Any]:
        groups = {f"groups of {name}": count for name, count in self.groups.items()}
        return {"rows": self.nobs, **groups, "chains": self._run.beta.shape[0], "draws each": self._run.beta.shape[1]}

    def _table(self) -> pd.DataFrame:
        columns = ["estimate", "std_error", "conf_low", "conf_high", "r_hat", "ess"]
        table = pd.concat([self.tidy()[columns], self.components[columns]]).rename_axis("term")
        return table.assign(ess=table["ess"].round(), r_hat=table["r_hat"].map("{:.3f}".format, na_action="ignore"))

    def _band(self, frame: pd.DataFrame | None) -> pd.DataFrame:
        return self.predict_interval(frame)

    def _series_of(self, position: int) -> np.ndarray:
        return [*np.moveaxis(self._run.beta, -1, 0), *self._run.draws.values()][position]

    def _trace(self, position: int, remark: str = "") -> figures.Panel:
        name, mixing = self._names[position], self._run.mixing
        title = f"{remark}{name}: R-hat {mixing.r_hat[position]:.3f}, ESS {mixing.ess[position]:.0f}"
        return partial(bayes_plots.trace, draws=self._series_of(position), title=title)

    def _panels(self) -> dict[str, figures.Panel]:
        slowest = int(np.nan_to_num(self._run.mixing.ess, nan=np.inf).argmin())
        panels = super()._panels() | {"trace": self._trace(slowest, "Slowest, ")}
        if self._encoded.places and self._encoded.places[0].kind != "level":
            panels["spatial"] = partial(bayes_plots.surface, effect=self.spatial_effect()["estimate"])
        return panels

    def plot_traces(self, terms: Columns = None) -> Any:
        """The chains of the named coefficients and components; by default of all, or the 24 that mix most slowly."""
        names = self._names
        slowest = sorted(np.argsort(self._run.mixing.ess)[: min(24, np.isfinite(self._run.mixing.ess).sum())])
        chosen = slowest if terms is None else [names.index(str(name)) for name in select(names, terms, "term")]
        return figures.figure(self.title, map(self._trace, chosen), 2.1)
