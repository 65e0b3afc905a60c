"""``jm.nlmm``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxmiss.batch.effort import call
from jaxmiss.errors import InputError, check_between, check_choice, check_integer, check_seed, listing
from jaxmiss.kernels.em.stochastic import BURN_IN
from jaxmiss.kernels.integrated.fitting import IntegratedFit, estimate_components
from jaxmiss.kernels.integrated.nlmm import ERRORS, NLMM
from jaxmiss.kernels.integrated.saem import chains_for, fit_nlmm_saem
from jaxmiss.kernels.numerics.quadrature import hermite_rule
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.fit import MAX_ITERATIONS
from jaxmiss.models.integrated import prediction
from jaxmiss.models.integrated.nonlinear import CurveData, Nonlinear
from jaxmiss.models.integrated.problem import Estimate
from jaxmiss.models.integrated.result import IntegratedMixedFit, labelled, method_name
from jaxmiss.models.integrated.specification import specify
from jaxmiss.models.mixed.dataset import Encoded
from jaxmiss.report.integrated_plots import Curves
from jaxmiss.tables.frames import with_text_names

METHODS = ("quadrature", "laplace", "saem")
SAEM_POINTS = 20_000  # of the grid for the log-likelihood at SAEM's estimate
DRAWN_GROUPS = 30
BOUNDLESS = 100  # the standard error of a log whose parameter has run to zero or infinity


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NonlinearMixedFit(IntegratedMixedFit):
    """`params` holds each parameter, or its log, and its covariates' coefficients.

    After SAEM, `trace` holds them at each sweep, and `tidy` gains their Monte Carlo errors.
    """

    method: str
    error: str
    trace: pd.DataFrame | None = None

    def typical(self, alpha: float = 0.05) -> pd.DataFrame:
        """The curve's parameters, with logs undone, where covariates and effects are zero."""
        stated = self._problem.stated
        table = self.tidy(alpha).reindex(stated.labels)[["estimate", "std_error", "conf_low", "conf_high"]]
        logged, errors = np.array(stated.logged), table["std_error"].to_numpy(copy=True)
        table.loc[logged] = np.exp(table.loc[logged])
        table["std_error"] = errors * np.where(logged, table["estimate"], 1.0)
        return table.set_axis(pd.Index(stated.curve.parameters, name="parameter"))

    def individual(self) -> pd.DataFrame:
        """Each group's own parameters at its modes, with logs undone. Covariates are averaged over its rows."""
        stated, grouping = self._problem.stated, self._problem.data.grouping(None)
        phi, sizes = prediction.of_rows_used(self._problem, self._fitted).phi, np.bincount(grouping.codes)
        means = [np.bincount(grouping.codes, own) / sizes for own in phi]
        columns = [np.exp(own) if log else own for own, log in zip(means, stated.logged, strict=True)]
        return pd.DataFrame(np.transpose(columns), grouping.levels, list(stated.curve.parameters))

    def _curves(self) -> Curves:
        """Some groups' curves along the input that varies most within groups, with the rest as in their first row."""
        problem, data = self._problem, self._problem.data
        codes = data.terms[0].grouping.codes if data.terms else np.zeros(data.n, int)
        first, inputs, (x, z, _) = np.unique(codes, return_index=True)[1], problem.inputs, data.encode()
        along = int((inputs != inputs[:, first[codes]]).sum(1).argmax())
        chosen = np.unique(np.linspace(0, len(first) - 1, DRAWN_GROUPS).astype(int))
        grid = np.linspace(inputs[along].min(), inputs[along].max(), 200)
        rows = np.repeat(first[chosen], len(grid))
        moved = inputs[:, rows]
        moved[along] = np.tile(grid, len(chosen))
        encoded = Encoded(x[:, rows], [own[:, rows] for own in z], moved)
        lines = prediction.Predictor(problem, self._fitted, encoded, [codes[rows]] * len(z)).centre()
        names = problem.stated.inputs[along], problem.stated.response
        return Curves(names, inputs[along], data.y, codes, chosen, grid, lines.reshape(len(chosen), -1))

    @property
    def _kinds(self) -> list[str]:
        effects = ["effects_qq", "caterpillar"] * bool(self.groups)
        return [
            "curves",
            "predictive",
            "pearson",
            "qq",
            "residuals",
            *["trace"] * (self.trace is not None),
            *effects,
            "coefficients",
        ]

    @property
    def _model(self) -> str:
        stated = self._problem.stated
        terms = [f"{name} ~ {text}" for name, text in zip(stated.labels, stated.covariates, strict=True) if text != "1"]
        return f"{self.formula} [{', '.join([*terms, self.error])}]"

    @property
    def _burn_in(self) -> int:
        return BURN_IN

    def _more_tables(self) -> dict[str, pd.DataFrame]:
        return super()._more_tables() | ({"Parameters": self.typical()} if any(self._problem.stated.logged) else {})


def _saem(model: NLMM, chains: int, sweeps: int, key: Array, rows: Any, start: Any, tolerance: Any, rule: Any) -> Any:
    found = fit_nlmm_saem(key, model, rows, start, tolerance, chains=chains, max_iterations=sweeps)
    llf, modes = model.loglik(found.theta, rows, rule, jnp.zeros(model.shape(rows)))
    fit = IntegratedFit(
        found.theta, found.cov, llf, modes, 0 * start, rule.nodes, 0 * llf, found.iterations, found.status
    )
    return Estimate(fit, *estimate_components(model, model.units(rows), fit.x, fit.cov)), found.trace, found.mc_error


def _by_saem(problem: Nonlinear, nodes: int | None, seed: int, tolerance: float, sweeps: int) -> tuple[Estimate, dict]:
    (model, rows, _), data, fixed = problem.arranged, problem.data, problem.basis.fixed
    if not data.terms:
        raise InputError("SAEM needs random effects. Without them the default method is exact.")
    rule = hermite_rule(nodes or min(9 + 12 * (sum(model.terms) == 1), int(SAEM_POINTS ** (1 / sum(model.terms)))))
    chains = chains_for(data.terms[0].grouping.count)
    key, hasty = jax.random.key(seed), rows.y.size * chains * problem.size < 40_000
    estimate, path, noise = call(_saem, model, chains, sweeps, key, rows, problem.start, tolerance, rule, hasty=hasty)
    trace, errors = np.full((estimate.fit.evaluations, len(problem.keep)), np.nan), np.full(len(problem.keep), np.nan)
    trace[:, problem.keep] = path[: len(trace), : len(fixed)] @ fixed.T
    errors[problem.keep] = np.sqrt(fixed**2 @ noise[: len(fixed)] ** 2)
    table = pd.DataFrame(trace, columns=[column.name for column in data.columns]).rename_axis("sweep")
    return estimate, {"trace": table, "_columns": {"mc_error": errors}}


def _without_runaways(problem: Nonlinear, estimate: Estimate) -> Estimate:
    """The likelihood levels off as a log runs away, so the search stops there as if at a maximum."""
    fit, own = estimate.fit, problem.targets[0]
    spreads = np.diagonal(fit.cov)[: len(own)] * (problem.steps**2 * problem.stated.logged)[own]
    if fit.status <= Status.UNRELIABLE and (spreads > BOUNDLESS**2).any():
        return estimate._replace(fit=fit._replace(status=np.int8(Status.NOT_IDENTIFIED)))
    return estimate


def _advice(problem: Nonlinear, estimate: Estimate, method: str, steps: int) -> list[str]:
    fit = estimate.fit
    if fit.status <= Status.UNRELIABLE:
        return problem.accuracy(estimate)
    if method == "saem":
        return [
            f"SAEM had not settled after {fit.evaluations} sweeps; see plot('trace'). Raise max_iterations, or use "
            "method='quadrature', which does better where a variance is small."
        ]
    if not np.isfinite(fit.llf):
        return ["The likelihood is not finite at the start. Give other values in `start`, or log a positive parameter."]
    remedy = "Try other values in `start`, or a curve with fewer parameters or random effects."
    if fit.status == Status.NOT_CONVERGED:
        remedy = remedy.replace("Try", "Try a higher max_iterations,") if fit.evaluations >= steps else remedy
        return [
            f"No maximum was found in {fit.evaluations} steps. {remedy} If a group's rows fit two quite different "
            "sets of parameters, try method='saem'."
        ]
    slopes = prediction.of_rows_used(problem, estimate, population=True).slopes(average=False)[0]
    sizes, vectors = np.linalg.eigh(slopes @ slopes.T) if np.isfinite(slopes).all() else (np.ones(1), np.zeros((1, 1)))
    flat = np.unique(problem.targets[0][(np.abs(vectors[:, sizes < 1e-8 * sizes[-1]]) > 0.1).any(1)])
    what = listing(problem.stated.curve.parameters[j] for j in flat) or "all the parameters"
    return [f"The data cannot fix {what}: the likelihood is flat, or rises without end. {remedy}"]


def nlmm(
    formula: str,
    data: Any,
    mean: Callable[..., Any] | None = None,
    *,
    start: Mapping[str, float] | None = None,
    covariates: Mapping[str, str] | None = None,
    log: Sequence[str] | str | None = None,
    error: str = "additive",
    method: str = "quadrature",
    nodes: int | None = None,
    weights: Any = None,
    seed: int = 0,
    tolerance: float = 0.05,
    max_iterations: int | None = None,
) -> NonlinearMixedFit:
    """A nonlinear mixed model, such as ``conc ~ one_compartment(dose, time) + (ka + cl + v || id)``.

    The curve is ``logistic_growth(time)``, ``one_compartment(dose, time)``, ``one_compartment_iv(dose, time)``, or the
    JAX function `mean`. That takes the formula's inputs and then its parameters, and needs rough values in `start`.
    `covariates` gives parameters their own terms, as in ``{"cl": "log(wt) + sex"}``. The parameters in `log` are
    modelled on the log scale. `error` is ``"additive"``, ``"proportional"`` or ``"combined"``, and `weights` divide its
    variance.

    `method` is ``"quadrature"``, with `nodes` per effect or by default as many as the answer needs; ``"laplace"``; or
    ``"saem"``, which runs until its Monte Carlo error is below `tolerance` standard errors. `max_iterations` is 200
    Newton steps, or 2,000 sweeps.
    """
    check_choice("error", error, ERRORS)
    check_choice("method", method, METHODS)
    seed, tolerance = check_seed(seed), check_between("tolerance", tolerance, 0, 1)
    default = 2000 if method == "saem" else 200
    steps = check_integer("max_iterations", default if max_iterations is None else max_iterations, 1, MAX_ITERATIONS)
    if method == "laplace" and nodes not in (None, 1):
        raise InputError("Laplace's approximation is one node. For more, use method='quadrature'.")
    stated = specify(formula, mean, start, covariates, log)
    problem = Nonlinear(CurveData(stated, with_text_names(data), weights), stated, error)
    nodes, more = problem.check_nodes(1 if method == "laplace" else nodes), dict[str, Any]()
    notes = problem.notes
    if method == "saem":
        estimate, more = _by_saem(problem, nodes, seed, tolerance, steps)
        if estimate.fit.status > Status.UNRELIABLE and (exact := problem.fit(nodes)).fit.status == Status.BOUNDARY:
            notes.append("The maximum is on the boundary, which SAEM cannot reach, so it was found by quadrature.")
            estimate, more, method = exact, {}, "quadrature"
    else:
        estimate = _without_runaways(problem, problem.fit(nodes, steps))
    how = " by SAEM" if method == "saem" else method_name(problem, estimate)
    title = f"Nonlinear {'mixed ' * bool(stated.terms)}model ({error} error){how}"
    fields = labelled(problem, estimate, estimate.fit.status, notes + _advice(problem, estimate, method, steps))
    return NonlinearMixedFit(title=title, method=method, error=error, **fields, **more)
