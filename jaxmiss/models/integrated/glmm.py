"""``jm.glmm``."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmiss.errors import InputError, check_choice, check_integer, counted, listing
from jaxmiss.kernels.integrated.families import FAMILIES
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.bootstrap import refitted
from jaxmiss.models.fit import MAX_ITERATIONS
from jaxmiss.models.integrated import prediction, simulation
from jaxmiss.models.integrated.generalised import Generalised
from jaxmiss.models.integrated.problem import Estimate
from jaxmiss.models.integrated.response import read_response
from jaxmiss.models.integrated.result import IntegratedMixedFit, labelled, method_name
from jaxmiss.models.mixed.dataset import Dataset
from jaxmiss.models.penalty import check_penalty, penalty_note
from jaxmiss.models.significance import TestResult
from jaxmiss.tables.frames import with_text_names

SMALL_GROUPS = 20  # binary rows per group, below which Laplace's approximation is noticeably biased
WIDE_OFFSET = 30  # a range on the link's scale that no exposure's log has


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GeneralisedMixedFit(IntegratedMixedFit):
    """`params` are on the link's scale, and hold within a group. `event` is the value that counts as a success."""

    family: str
    link: str
    event: Any

    @property
    def _model(self) -> str:
        return f"{self.formula} [{self.link if self.family == 'binomial' else self.family}]"

    def overdispersion(self, n: int = 500, seed: int = 0) -> TestResult:
        """Whether the counts vary more than the model allows, by a parametric bootstrap with `n` refits.

        The statistic is the sum of squared Pearson residuals over its mean in the refits, so it is about 1 if the
        model holds. The residual degrees of freedom cannot serve, since the modes use up an unknown share of them.
        """
        problem = self._problem
        if problem.binary:
            raise InputError("A binary response cannot be overdispersed: its mean fixes its variance.")
        weight = 1.0 if problem.data.weight is None else problem.data.weight
        observed = np.sum(weight * self.residuals("pearson").to_numpy()[problem.data.used] ** 2)
        draws = refitted(simulation.resampler(problem, self._fitted, "pearson"), n, seed)
        draws = draws[np.isfinite(draws)]
        expected = float(draws.mean()) if len(draws) else np.nan
        pvalue = (1 + (draws >= observed).sum()) / (1 + len(draws)) if len(draws) else np.nan
        remedy = "family='negative_binomial'" if self.family == "poisson" else "a random intercept for each row"
        notes = (f"The counts vary more than the model allows. Try {remedy}.",) * bool(pvalue < 0.05)
        title = "Overdispersion (Pearson's statistic over its expectation, which is the df)"
        return TestResult(title, float(observed / expected), expected, float(pvalue), self.status, notes)


def _alike_within(problem: Generalised) -> str | None:
    """A grouping none of whose groups has both a success and a failure, so that its variance has no bound."""
    y, trials = problem.data.y, problem.trials
    for name, grouping in problem.data.groupings.items() if problem.family == "binomial" else ():
        if not (np.bincount(grouping.codes, y) * np.bincount(grouping.codes, trials - y)).any():
            return name
    return None


def _separated_within(problem: Generalised, estimate: Estimate) -> bool:
    """Whether the fit, at the modes, puts every success above one half and every failure below."""
    if not problem.binary or not problem.data.terms:
        return False
    chances = problem.mean(prediction.of_rows_used(problem, estimate).centre())
    return bool((np.abs(problem.data.y - chances) < 0.5).all())


def _diagnose(problem: Generalised, estimate: Estimate, max_iterations: int) -> tuple[int, list[str]]:
    """The status, and what it means for this fit."""
    fit, data = estimate.fit, problem.data
    if name := _alike_within(problem):
        cause = f"No {name!r} has both a success and a failure, so its variance has no bound."
        return Status.NOT_IDENTIFIED, [f"{cause} Analyse one row for each."]
    if fit.status <= Status.UNRELIABLE:
        if not problem.penalty and _separated_within(problem, estimate):
            cause = "Given each group's effects the terms separate the outcomes, so the estimates may have no bound."
            return Status.UNRELIABLE, [f"{cause} Use fewer terms, or penalty=True."]
        return fit.status, problem.accuracy(estimate)
    p = len(problem.spreads)
    if np.abs(fit.step[:p] @ problem.arrays.x).max() > 0.1 and (named := separating(problem)):
        s = "s" * (len(named) == 1)
        cause = f"separate{s} the outcomes" if problem.family == "binomial" else f"pick{s} out only zero counts"
        remedy = "Use fewer terms" + ("." if problem.penalty else ", or penalty=True.")
        return Status.NOT_IDENTIFIED, [f"The likelihood has no maximum: {listing(named)} {cause}. {remedy}"]
    simpler = " Choose fewer random effects." * bool(data.terms)
    if (span := np.ptp(problem.offset)) > WIDE_OFFSET:
        simpler = f" The offset spans {span:.3g} on the link's scale. Write an exposure as offset(log(...))."
    elif fit.status == Status.NOT_CONVERGED and fit.evaluations >= max_iterations:
        simpler = " Raise max_iterations" + ", or choose fewer random effects" * bool(data.terms) + "."
    if fit.status == Status.NOT_IDENTIFIED:
        return fit.status, [
            f"The data cannot fix every parameter: the likelihood is flat, or rises without end.{simpler}"
        ]
    return fit.status, [f"No maximum was found in {counted(fit.evaluations, 'step')}.{simpler}"]


def separating(problem: Generalised) -> list[str]:
    """The coefficients of a direction along which no row's likelihood falls and some rise, by linear programming.

    A second programme finds the least standardised slopes that raise the same rows, so that bystanders go unnamed.
    """
    from scipy.optimize import linprog

    y, x = problem.data.y, problem.arrays.x
    side = 1.0 * (y == problem.trials) * (problem.family == "binomial") - (y == 0)
    rows, level = np.unique((x * side).T[side != 0], axis=0), np.unique(x.T[side == 0], axis=0)
    found = linprog(-rows.sum(0), -rows, np.zeros(len(rows)), level, np.zeros(len(level)), bounds=(-1, 1))
    if not found.success or -found.fun < 1e-4:
        return []
    slopes, p = problem.spreads[:, None] * problem.basis.fixed, len(x)
    bounded = np.block([[-rows, 0 * rows], [slopes, -np.eye(p)], [-slopes, -np.eye(p)]])
    margins, costs = np.pad(-1.0 * (rows @ found.x > 1e-4), (0, 2 * p)), np.repeat([0, 1], p)
    least = linprog(costs, bounded, margins, np.hstack([level, 0 * level]), np.zeros(len(level)), bounds=(None, None))
    speed = np.abs(slopes @ (least if least.success else found).x[:p])
    names = [column.name for column in itertools.compress(problem.data.columns, problem.keep)]
    return list(itertools.compress(names, speed > 0.05 * speed.max())) or names[:1]


def glmm(
    formula: str,
    data: Any,
    family: str = "binomial",
    *,
    link: str | None = None,
    nodes: int | None = None,
    trials: Any = None,
    weights: Any = None,
    event: Any = None,
    penalty: bool | float = False,
    max_iterations: int = 200,
) -> GeneralisedMixedFit:
    """A generalised linear mixed model, such as ``y ~ t*arm + offset(log(days)) + (1 | id)``.

    `family` is ``"binomial"``, whose `link` is ``"logit"``, ``"probit"`` or ``"cloglog"``; ``"poisson"``; or
    ``"negative_binomial"``. A binomial response has two values, of which the later or `event` is the success; or it
    is ``cbind(successes, failures)``; or it counts successes out of `trials`, a column or a number.

    `nodes` is the number of quadrature nodes per effect, where 1 is Laplace's approximation. By default a model with
    one grouping gets more until its answer stays, and one with several gets 1. A row of weight w in `weights` counts
    as w rows of its groups. ``penalty=True`` gives standardised slopes a standard normal prior, and a number sets its
    precision.
    """
    if isinstance(family, str) and family in ("gaussian", "normal"):
        raise InputError("For a normal response, use jm.lmm.")
    check_choice("family", family, FAMILIES)
    link = next(iter(FAMILIES[family])) if link is None else link
    check_choice(f"link of the {family} family", link, FAMILIES[family])
    check_integer("max_iterations", max_iterations, 1, MAX_ITERATIONS)
    penalty = check_penalty(penalty)
    frame = with_text_names(data)
    response = read_response(formula, frame, family == "binomial", trials, weights, event)
    if repeated := response.formula.repeated:
        raise InputError(f"{repeated.kind}(...) is a structure of normal residuals, for jm.lmm. Use random effects.")
    dataset = Dataset(response.formula, frame, response.y, response.weights)
    problem = Generalised(dataset, family, link, response.trials, penalty)
    estimate = problem.fit(problem.check_nodes(nodes), max_iterations)
    (status, advice), notes = _diagnose(problem, estimate, max_iterations), problem.notes
    if response.event not in (None, 1):
        notes.append(f"A success is {response.event!r}.")
    notes += penalty_note(penalty)
    inner = problem.inner
    if (
        inner
        and nodes is None
        and estimate.fit.nodes == 1
        and problem.binary
        and dataset.n < SMALL_GROUPS * inner.count
    ):
        notes.append(
            f"Laplace's approximation can be biased with as few as {dataset.n / inner.count:.3g} binary rows per "
            f"{inner.name!r}. bootstrap() shows by how much."
        )
    kind = "mixed model" if dataset.terms else "model"
    title = f"Generalised linear {kind} ({family.replace('_', ' ')}, {link}){method_name(problem, estimate)}"
    fields = labelled(problem, estimate, status, notes + advice)
    fields["_log_odds"] = link == "logit"
    return GeneralisedMixedFit(title=title, family=family, link=link, event=response.event, **fields)
