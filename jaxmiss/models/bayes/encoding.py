"""A formula and a table as the sampler's model and arrays."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, counted, listing
from jaxmiss.kernels.bayes import problem
from jaxmiss.models.bayes.places import Space, Time
from jaxmiss.models.regression.encoding import Encoding
from jaxmiss.models.regression.estimation import informative, too_few_rows
from jaxmiss.models.regression.response import encode_response
from jaxmiss.tables import frames
from jaxmiss.tables.formula.grouped import GroupedFormula, Grouping, Offset, RandomTerm, bind_random, parents
from jaxmiss.tables.formula.model_frame import Binder, Formula, independent, independent_of_constant

LARGEST_RESPONSE = 1e105
REPEATS = 5  # of a value within groups, without an exception, that show a covariate to belong to the groups
MAX_EFFECTS = 12  # per grouping
MAX_ROWS = 2_000_000
MAX_CELLS = 40_000_000  # rows x coefficients x random effects of one grouping


class Factor(NamedTuple):
    """All the random effects of one grouping."""

    grouping: Grouping
    terms: list[RandomTerm]
    names: list[str]

    @property
    def blocks(self) -> tuple[int, ...]:
        return tuple(label for label, term in enumerate(self.terms) for _ in term.names)


def read_response(formula: Formula, frame: pd.DataFrame) -> np.ndarray:
    """NaN where missing. A plain column may hold outliers far beyond the limit of other columns."""
    node = formula.response
    if node.kind != "column" or frames.kind(frame[node.value]) != "number":
        return encode_response(formula, frame, True, None)[0]
    values = pd.to_numeric(frame[node.value]).to_numpy(float, na_value=np.nan)
    far = (np.abs(values) > frames.LARGEST) & (np.abs(values) <= LARGEST_RESPONSE)
    if len(beyond := values[np.isfinite(values) & (np.abs(values) > LARGEST_RESPONSE)]):
        raise InputError(
            f"Column {node.value!r} holds {beyond[0]:.0e}; the limit for a response is {LARGEST_RESPONSE}."
        )
    near = pd.DataFrame({node.value: np.where(far, 1.0, values)}, index=frame.index)
    return np.where(far, values, encode_response(formula, near, True, None)[0])


def _share_within_groups(formula: GroupedFormula, frame: pd.DataFrame, notes: list[str]) -> dict[str, str]:
    """Fill, in place, the gaps of covariates that are constant within groups.

    Returns those that whole groups lack, each with the coarsest grouping in which it is constant.
    """
    shared: dict[str, str] = {}
    incomplete = [name for name in formula.covariates if name not in formula.labels and frame[name].isna().any()]
    groupings = dict.fromkeys(term.factors for term in formula.random if incomplete)
    keys = {":".join(factors): [frame[factor].to_numpy() for factor in factors] for factors in groupings}
    for name in incomplete:
        ways = {label: frame[name].groupby(key, sort=False) for label, key in keys.items()}
        for label, within in sorted(ways.items(), key=lambda way: way[1].ngroups):
            distinct, before = within.nunique(), frame[name].isna()
            if distinct.max() == 1 and within.count().sum() - distinct.sum() >= REPEATS:
                frame[name] = frame[name].where(~before, within.transform("first").array)
                if filled := (before & frame[name].notna()).sum():
                    notes.append(f"{name!r} is constant within {label}, which filled {filled} of its gaps.")
                shared |= {name: label} if distinct.min() == 0 else {}
                break
    return shared


class Encoded:
    """The rows used, their arrays, and what it takes to encode other rows in the same way."""

    def __init__(
        self, formula: GroupedFormula, frame: pd.DataFrame, model: problem.Model, spatial: list[str], time: str | None
    ) -> None:
        if len(frame) > MAX_ROWS:
            raise InputError(f"The table has {len(frame):,} rows; the limit of jm.bayes is {MAX_ROWS:,}.")
        self.formula, self.notes = formula, list[str]()
        self.response = read_response(formula.fixed, frame)
        placing = [*formula.labels, *spatial, *([time] if time else [])]
        if own := [name for name in (*spatial, time) if name in formula.fixed.response.columns]:
            raise InputError(f"{listing(own)} is the response, and cannot also be a place or a time.")
        self.frame = frame[list(dict.fromkeys([*formula.covariates, *placing]))].copy()
        shared = _share_within_groups(formula, self.frame, self.notes)
        owner = max(shared.values(), key=list(shared.values()).count, default=None)  # only one grouping's are drawn
        self.used = self._choose_rows([*placing, *(name for name in shared if shared[name] != owner)])
        rows, y = self.frame.loc[self.used], self.response[self.used]
        self.n, self.scored = len(y), int((~np.isnan(y)).sum())
        self.fixed = Encoding(formula.fixed, rows, y, rows.iloc[:, :0])
        self.terms = tuple(column.name for column in self.fixed.columns)
        self.keep = self._estimable(model.prior)

        binder = Binder.of(rows, formula.covariates)
        self._coder, self.factors = binder.coder, self._factors(bind_random(formula, rows, binder))
        self._offset, self._state = Offset(formula, binder), tuple(binder.state)
        columns = self.fixed.values
        matrix = self.fixed.matrix(columns, self.n)
        self.offset, slopes = self.other_columns(rows, matrix)
        self.y = y - self.offset
        if np.nanmin(self.y) == np.nanmax(self.y):
            raise InputError(f"The response {formula.fixed.response_text!r} has only one value in the rows used.")
        self._check_effects(slopes)

        self.places: list[Space | Time] = [Space(rows, spatial, model.processes[0])] if spatial else []
        if time:
            if independent(np.vstack([matrix[self.keep], np.ones(self.n)]))[-1]:
                raise InputError("A level starts from the intercept, so the formula needs one. Remove the '0 +'.")
            self.places.append(Time(rows, time))
        # Padding that repeats a row keeps every group inside its parent.
        groups = ((factor.grouping.codes, z) for factor, z in zip(self.factors, slopes, strict=True))
        self.data = problem.Data(
            frames.pad_rows(self.y),
            frames.repeat_last(matrix),
            self.keep,
            tuple(problem.Groups(*map(frames.repeat_last, own)) for own in groups),
            tuple(place.padded() for place in self.places),
        )
        self.model = replace(
            model,
            intercept=self.terms[0] == "Intercept",
            groups=tuple(map(self._grouping, self.factors)),
            nested=self._nested(),
        )
        self.shared = [name for name in self.fixed.incomplete if name in shared]
        if self.fixed.incomplete:
            self._model_gaps(self.fixed.data(columns, y), owner)

    def _model_gaps(self, covariates: Any, owner: str | None) -> None:
        """Add the incomplete covariates' model. Those `shared` are drawn once for each group of `owner`."""
        fixed = self.fixed
        self.data = self.data._replace(covariates=covariates, state=fixed.state)
        linear = fixed.is_linear_in_gaps(covariates)
        self.model = replace(self.model, covariates=fixed.model(True, False), linear_in_gaps=linear)
        self.notes += fixed.scale_notes()
        if self.shared:
            kinds = [name for name, _ in fixed.rebuild.continuous], fixed.rebuild.categorical
            places = (tuple(j for j, name in enumerate(names) if name in self.shared) for names in kinds)
            which = [factor.grouping.name for factor in self.factors].index(str(owner))
            self.model = replace(self.model, shared=problem.Shared(which, *places))
            self.notes.append(f"Drew {listing(self.shared)} once for each group of {owner}.")

    def _choose_rows(self, placing: list[str]) -> np.ndarray:
        """Rows with a response whose gaps can be drawn, and those without one that inform the covariates' model."""
        formula, frame, scored = self.formula, self.frame, ~np.isnan(self.response)
        alone = {(factor.text,) for term in formula.fixed.terms if len(term) == 1 for factor in term}
        needed = [*placing, *(name for node in formula.offsets.values() for name in node.columns)]
        for effects in formula.effects:  # a random slope is rebuilt from its fixed effect's column, if there is one
            for term in effects.terms:
                own = [name for factor in term for name in effects.factors[factor].columns]
                numeric = all(frames.kind(frame[name]) == "number" for name in own)
                needed += [] if numeric and tuple(factor.text for factor in term) in alone else own
        needed = list(dict.fromkeys(needed))
        lacking = frame[needed].isna().to_numpy()
        placed = ~lacking.any(1)
        if (scored & ~placed).any():
            names = listing(np.array(needed, object)[lacking[scored].any(0)])
            self.notes.append(f"Dropped {(scored & ~placed).sum()} of {len(frame)} rows for their gaps in {names}.")
            if not (scored & placed).any():
                raise InputError(f"No row has both the response and {names}.")
        if absent := (~scored).sum():
            self.notes.append(f"The response is integrated out in the {counted(absent, 'row')} without one.")
        seen = frame[formula.fixed.covariates].notna().to_numpy()
        return placed & (scored | informative(seen, scored & placed))

    def _estimable(self, prior: str) -> np.ndarray:
        """With more columns than rows a proper prior still separates them, so only constant ones are left out."""
        fixed, k = self.fixed, len(self.terms)
        if self.scored > k or (prior == "flat" and self.scored > fixed.keep.sum()):
            self.notes += fixed.notes
            return fixed.keep
        if prior == "flat" or self.scored < 3:
            raise InputError(
                f"{too_few_rows(self.scored, k)} "
                "From 3 rows on, prior='horseshoe' or 'normal' can have more coefficients than rows."
            )
        if self.frame.loc[self.used, fixed.covariates].isna().any(axis=None):
            raise InputError("Missing covariates can be drawn only if there are more rows than coefficients.")
        keep = (np.ptp(fixed.guess, axis=1) > 0) | (np.array(self.terms) == "Intercept")
        constant = listing(np.array(self.terms, object)[~keep])
        self.notes += [f"Constant, and not estimated: {constant}."] * int(not keep.all())
        return keep

    @staticmethod
    def _factors(terms: list[RandomTerm]) -> list[Factor]:
        factors = []
        for name in dict.fromkeys(term.grouping.name for term in terms):
            own = sorted((t for t in terms if t.grouping.name == name), key=lambda t: "Intercept" not in t.names)
            factors.append(Factor(own[0].grouping, own, [effect for term in own for effect in term.names]))
        return factors

    def _check_effects(self, slopes: list[np.ndarray]) -> None:
        width = max((len(factor.names) for factor in self.factors), default=1)
        if self.n * len(self.terms) * width > MAX_CELLS:
            raise InputError(
                f"Rows x coefficients x random effects is {self.n * len(self.terms) * width:,}; "
                f"the limit is {MAX_CELLS:,}."
            )
        for factor, z in zip(self.factors, slopes, strict=True):
            name, z = factor.grouping.name, z[:, ~np.isnan(self.y)]
            if len(z) > MAX_EFFECTS:
                raise InputError(f"{name!r} has {len(z)} random effects; the limit is {MAX_EFFECTS}.")
            if factor.grouping.count >= self.n:
                raise InputError(f"{name!r} has a group for every row, so its effects cannot be told from the errors.")
            distinct = np.r_[True, independent_of_constant(z[1:])] if factor.names[0] == "Intercept" else independent(z)
            if not distinct.all():
                aliased = listing(np.array(factor.names, object)[~distinct])
                raise InputError(f"The random effects {aliased} of {name!r} are aliased with its others. Remove them.")

    def sources(self, factor: Factor) -> tuple[int, ...]:
        """For each effect that involves an incomplete covariate, its column of the model matrix; otherwise -1."""
        incomplete = set(self.fixed.incomplete)
        gappy = {column.name: j for j, column in enumerate(self.fixed.columns) if column.variables & incomplete}
        return tuple(gappy.get(name, -1) for name in factor.names)

    def _grouping(self, factor: Factor) -> problem.Grouping:
        count = factor.grouping.count
        size = -(-count // 32) * 32 if count < 512 else frames.bucket(count)
        return problem.Grouping(size, factor.blocks, self.sources(factor), factor.names[0] == "Intercept")

    def _nested(self) -> tuple[problem.Nesting, ...]:
        pairs = []
        for i, outer in enumerate(self.factors):
            for j, inner in enumerate(self.factors):
                if i != j and parents(inner.grouping.codes, outer.grouping.codes) is not None:
                    # Slopes are the same columns in both only if both standardise them alike.
                    alike = (outer.names, outer.blocks) == (inner.names, inner.blocks)
                    shared = range(len(outer.names) if alike else outer.names[0] == inner.names[0] == "Intercept")
                    pairs += [problem.Nesting(i, j, effect, effect) for effect in shared]
        return tuple(pairs)

    def other_columns(self, rows: pd.DataFrame, matrix: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The offset (n,) and each factor's columns (q, n), with NaN in gaps that the model `matrix` does not fill."""
        columns, n, slopes = self._coder(rows, self.formula.covariates), len(rows), []
        with np.errstate(all="ignore"):
            for factor in self.factors:
                z = np.vstack([term.matrix(columns, n, self._state) for term in factor.terms])
                sources = np.array(self.sources(factor))
                slopes.append(np.where(sources[:, None] >= 0, matrix[sources], z))
            return self._offset(columns, self._state) + np.zeros(n), slopes
