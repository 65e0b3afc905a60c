"""Where an analysis asks about something that the imputation model left out, and so drew as absent."""

from typing import NamedTuple

from jaxmiss.errors import listing
from jaxmiss.tables.formula.expressions import Node
from jaxmiss.tables.formula.grouped import GroupedFormula
from jaxmiss.tables.formula.model_frame import Formula
from jaxmiss.tables.formula.syntax import Term


class Scope(NamedTuple):
    """What the imputations know of. Columns go by their names as text."""

    predictors: dict[str, set[str]]  # of each column that was drawn
    derived: dict[str, set[str]]  # each derived column's sources
    terms: set[frozenset[str]]  # of the analysis that they are compatible with, as sets of factors
    cluster: set[str]


def _is_linear(node: Node) -> bool:
    return node.kind == "column" or (node.kind in ("C", "center", "scale") and _is_linear(node.children[0]))


def curved_terms(formula: Formula) -> list[Term]:
    """Its interactions and curves."""
    return [term for term in formula.terms if len(term) > 1 or not all(_is_linear(formula.factors[f]) for f in term)]


def notes(scope: Scope, formula: GroupedFormula) -> list[str]:
    fixed, result = formula.fixed, []

    def sources(names: list[str]) -> set[str]:
        return set().union(*(scope.derived.get(name, {name}) for name in names))

    used = sources([*fixed.response.columns, *fixed.covariates])
    drawn = used & set(scope.predictors)
    if not drawn:
        return []
    if lacking := sorted(set().union(*(used - scope.predictors[name] - {name} for name in drawn)) - scope.cluster):
        result.append(
            f"The imputation left {listing(lacking)} out of its predictors, which biases their effects toward zero."
        )
    visit = {formula.repeated.visit} if formula.repeated else set()
    groups = [name for name in formula.labels if name not in visit]
    if groups and not set(groups) & scope.cluster and not all(set(groups) <= scope.predictors[name] for name in drawn):
        result.append(
            f"The imputation ignored the groups {listing(groups)}, which biases their variance. Give jm.mice `cluster`."
        )
    curved = [
        ":".join(factor.text for factor in term)
        for term in curved_terms(fixed)
        if frozenset(factor.text for factor in term) not in scope.terms
        and drawn & sources([*fixed.response.columns, *(name for f in term for name in fixed.factors[f].columns)])
    ]
    if curved:
        remedy = " Give jm.mice this formula as `analysis`." * (not formula.labels)
        result.append(f"The imputation did not model {listing(curved)}, which can bias them toward zero.{remedy}")
    return result
