"""One chain of imputations: a scan over sweeps, each a scan over the visits.

The design's cross-products are kept up to date, and a linear model subtracts those of its column's gaps. So a
visit costs a few passes over the table, and a full matrix product only over the gaps.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.missing.chained import categories, compatible, linear, matching, two_level
from jaxmiss.kernels.missing.chained.plan import Plan, Settings, Step, Visit, Visits, arrange
from jaxmiss.kernels.missing.chained.view import Drawn, Event, Gaps, View, flag
from jaxmiss.kernels.numerics.mapping import map_in_batches
from jaxmiss.kernels.numerics.scaling import standardise
from jaxmiss.kernels.numerics.status import Status, require
from jaxmiss.kernels.numerics.sums import cross_products, group_means, take

MODELS: dict[str, Callable[[View], Drawn]] = {
    "pmm": matching.pmm,
    "normal": linear.normal,
    "two_level": two_level.two_level,
    "multinomial": categories.multinomial,
    "ordinal": categories.ordinal,
}
ROW_BITS = 28


class Table(NamedTuple):
    x: Any  # (p, n), NaN in the gaps; categories as codes from 0
    weight: Any  # (n,): 1 in the rows that the models are fitted to, else 0
    cluster: Any = None  # (n,): codes from 0
    leader: Any = None  # (n,): the first row of each row's cluster
    terms: Any = None  # which of the outcome's terms are not aliased


class Chain(NamedTuple):
    values: Array  # (p, n)
    trace: Array  # (iterations, 3, p): the imputed values' mean and sd, and the column's mean squared correlation
    events: Array  # (iterations, visits)
    involved: Array  # (visits, K): the design rows behind the events


class _State(NamedTuple):
    values: Array
    design: Array
    gram: Array
    memory: Array  # (visits, size)


class _Sweeper:
    """The parts of a chain that do not change."""

    def __init__(self, plan: Plan, settings: Settings, table: Table) -> None:
        self.plan, self.settings, self.table = plan, settings, table
        n, k = table.x.shape[1], len(settings.owner)
        self.gap = jnp.isnan(table.x)
        self.fitted = ~self.gap & (table.weight > 0)
        # Each column's rows in the order: gaps, rows to fit, others.
        group = jnp.where(self.gap, 0, jnp.where(self.fitted, 1, 2)).astype(jnp.int32)
        order = lax.sort((group << ROW_BITS) | jnp.arange(n, dtype=jnp.int32), is_stable=False) & ((1 << ROW_BITS) - 1)
        self.order, self.gaps = jnp.pad(order, ((0, 0), (0, -n % plan.block))), self.gap.sum(1)
        raw = _raw(jnp.where(self.fitted, table.x, jnp.nan)[settings.owner], settings.level)
        centre, scale, _ = standardise(raw)[1]
        self.centre, self.scale = centre, jnp.where(settings.level < 0, scale, 1.0)
        self.formulas = compatible.Formulas(plan, table.x, settings.state)
        self.memory = max(1, compatible.outcome_memory(plan, k), *(step.parameters for step in plan.steps))
        terms = plan.outcome.terms if plan.outcome else 0
        clustered = two_level.uniforms_needed(k, plan.clusters) if plan.clusters else 0
        self.uniforms = 1 + max(linear.uniforms_needed(k + terms), clustered, *(step.parameters for step in plan.steps))

    def start(self, key: Array, given: Array | None) -> _State:
        """Gaps take the `given` values, and where there are none, observed ones at random."""
        x, settings = self.table.x, self.settings
        place = self.gaps[:, None] + (jax.random.uniform(key, x.shape) * self.fitted.sum(1)[:, None]).astype(int)
        values = jnp.take_along_axis(x, jnp.take_along_axis(self.order, place, 1, mode="clip"), 1, mode="clip")
        values = jnp.where(self.gap, values if given is None else jnp.where(jnp.isnan(given), values, given), x)
        if self.plan.derived:
            column = self.formulas.columns(values.__getitem__)
            for index, _ in self.plan.derived:
                values = values.at[index].set(jnp.nan_to_num(column(index), posinf=0, neginf=0))
        design = (_raw(values[settings.owner], settings.level) - self.centre[:, None]) / self.scale[:, None]
        design = jnp.where(settings.owner[:, None] < 0, 1.0, design)
        memory = jnp.zeros((len(settings.visits.column), self.memory))
        return _State(values, design, cross_products(design, self.table.weight), memory)

    def _view(self, step: Step, state: _State, visit: Visits, memory: Array, uniform: Array) -> View:
        plan, table, design = self.plan, self.table, state.design
        gaps = Gaps(self.order[visit.column], self.gaps[visit.column])
        weight = table.weight * (step.compatible | ~self.gap[visit.column])
        if step.between:
            design = take(group_means(design, table.cluster, plan.clusters), table.cluster)
            weight = weight * (table.leader == jnp.arange(len(weight)))

        def without(rows: Array, real: Array, gram: Array) -> Array:
            part = take(design, rows) * (real * take(table.weight, rows))
            return gram - part @ part.T

        def gram() -> Array:
            if step.between:
                return cross_products(design, weight)
            return state.gram if step.compatible else gaps.loop(plan, without, state.gram)

        return View(
            plan=plan,
            step=step,
            design=design,
            gram=gram,
            weight=weight,
            predictors=visit.predictors,
            row=visit.first,
            values=state.values[visit.column],
            centre=self.centre[visit.first],
            scale=self.scale[visit.first],
            levels=visit.levels,
            bounds=visit.bounds,
            delta=None if self.settings.deltas is None else self.settings.deltas[visit.delta],
            gaps=gaps,
            cluster=table.cluster,
            memory=memory,
            uniform=uniform,
        )

    def _response(self, state: _State) -> Array:
        """The outcome model's response, in its units and with its gaps."""
        assert self.plan.outcome is not None
        column, row = self.plan.outcome.column, self.settings.visits.first[0]
        return jnp.where(
            self.gap[column], jnp.nan, state.design[row] if self.plan.outcome.linear else state.values[column]
        )

    def _impute(
        self, step: Step, key: Array, uniform: Array, state: _State, visit: Visits, memory: Array, basis: Any
    ) -> tuple[Array, Array, Array, Array]:
        """A value for every gap of the visited column, then the memory, the events and the predictors involved."""
        if step.method == "derived":
            values = self.formulas.columns(state.values.__getitem__)(step.column)
            return values, memory, jnp.zeros((), jnp.int32), jnp.zeros_like(visit.predictors)
        view = self._view(step, state, visit, memory, uniform[: self.uniforms])
        if step.method == "outcome":
            drawn = compatible.outcome(view, self.formulas, state.values, basis)
        else:
            drawn = MODELS[step.method](view)
        if step.compatible:
            known = self.formulas, state.values, visit.column, basis, state.memory[0], self._response(state)
            values = compatible.weigh(key, view, drawn, *known)
        else:
            values = drawn.sample(uniform[self.uniforms :], None)
        if drawn.memory is not None:
            memory = memory.at[: len(drawn.memory)].set(drawn.memory)
        return take(values, self.table.leader if step.between else None), memory, drawn.events, drawn.involved

    def visit(self, basis: Any, state: _State, inputs: tuple[Array, Array, Visits]) -> tuple[_State, Any]:
        (number, key, visit), settings, span = inputs, self.settings, self.plan.span
        uniform = jax.random.uniform(key, (self.uniforms + state.values.shape[1],))
        branches = [partial(self._impute, step) for step in self.plan.steps]
        known = jax.random.fold_in(key, 1 << 31), uniform, state, visit, state.memory[number], basis
        drawn, memory, events, involved = lax.switch(visit.step, branches, *known)
        wanted = self.gap[visit.column] & (True if settings.masks is None else settings.masks[visit.only])
        events |= flag((wanted & ~jnp.isfinite(drawn)).any(), Event.NOT_FINITE)
        values = jnp.where(wanted & jnp.isfinite(drawn), drawn, state.values[visit.column])

        first = jnp.minimum(visit.first, len(settings.owner) - span)
        owner, level, centre, scale, old = (
            lax.dynamic_slice_in_dim(a, first, span) for a in (*settings[:2], self.centre, self.scale, state.design)
        )
        rows = (_raw(values[None], level) - centre[:, None]) / scale[:, None]
        rows = rows if span == 1 else jnp.where(owner[:, None] == visit.column, rows, old)
        design = lax.dynamic_update_slice_in_dim(state.design, rows, first, 0)
        products = design @ (rows * self.table.weight).T
        gram = lax.dynamic_update_slice_in_dim(state.gram, products, first, 1)
        gram = lax.dynamic_update_slice_in_dim(gram, products.T, first, 0)
        memory = lax.dynamic_update_index_in_dim(state.memory, memory, number, 0)
        values = lax.dynamic_update_index_in_dim(state.values, values, visit.column, 0)
        return _State(values, design, gram, memory), (events, involved)

    def statistics(self, state: _State) -> Array:
        count = jnp.maximum(self.gaps, 1)
        mean = (state.values * self.gap).sum(1) / count
        sd = jnp.sqrt((((state.values - mean[:, None]) * self.gap) ** 2).sum(1) / count)
        cov = state.gram[1:, 1:] - jnp.outer(state.gram[0, 1:], state.gram[0, 1:]) / state.gram[0, 0]
        owner = self.settings.owner[1:]
        squared = cov * cov / (jnp.outer(jnp.diagonal(cov), jnp.diagonal(cov)) + 1e-30) * (owner[:, None] != owner)
        own = owner == jnp.arange(len(mean))[:, None]
        return jnp.stack([mean, sd, own @ squared.sum(1) / jnp.maximum(own.sum(1) * (~own).sum(1), 1)])


def _raw(values: Array, level: Array) -> Array:
    """Design rows before standardising: the values themselves, or whether they are the rows' levels."""
    return jnp.where((level[:, None] < 0) | jnp.isnan(values), values, values == level[:, None])


def run_chain(key: Array, plan: Plan, settings: Settings, table: Table, start: Array | None = None) -> Chain:
    """`plan.iterations` sweeps, from the values `start` (p, n) where those are given and not NaN."""
    settings = settings._replace(**jax.tree.map(jnp.asarray, settings._asdict()))
    sweeper, count = _Sweeper(plan, settings, table), len(settings.visits.column)
    keys = jax.random.split(key, 1 + plan.iterations * count)
    first = sweeper.start(keys[0], start)
    basis = None if plan.outcome is None else sweeper.formulas.basis(first.values, table.weight, table.terms)

    def sweep(carry: tuple[_State, Array], keys: Array) -> tuple[tuple[_State, Array], Any]:
        inputs = jnp.arange(count), keys, settings.visits
        state, (events, involved) = lax.scan(partial(sweeper.visit, basis), carry[0], inputs)
        return (state, carry[1] | involved), (sweeper.statistics(state), events)

    nothing = jnp.zeros_like(settings.visits.predictors)
    (last, involved), (trace, events) = lax.scan(sweep, (first, nothing), keys[1:].reshape(plan.iterations, count))
    return Chain(last.values, trace, events, involved)


class Chained(NamedTuple):
    completed: Array  # (m, n, p)
    trace: Array  # (m, iterations, 3, p)
    status: Array


def chained_equations(
    key: Array,
    x: Array,
    methods: Sequence[str | None] | str = "pmm",
    *,
    levels: Sequence[int] | None = None,
    cluster: Array | None = None,
    clusters: int = 0,
    m: int = 20,
    iterations: int = 10,
    donors: int = 5,
) -> Chained:
    """`m` completed copies of `x` (n, p), with every column predicted from all the others.

    `methods` has a name for each column, or None for a complete one. A column with `levels` (0 for a number) holds
    codes from 0. `cluster` (n,) holds codes below `clusters`, for ``"two_level"``. All but the arrays are static.
    """
    n, p = x.shape
    methods = [methods] * p if isinstance(methods, str) else methods
    visits = [Visit(j, method, range(p)) for j, method in enumerate(methods) if method]
    options: dict[str, Any] = {"iterations": iterations, "donors": donors, "clusters": clusters}
    plan, settings = arrange(levels or [0] * p, visits, gap_block(n), **options)
    return run_chains(key, plan, settings, Table(x.T, jnp.ones(n), cluster), m)


def gap_block(n: int) -> int:
    """How many gaps to handle at a time in columns of n rows."""
    return min(512 if jax.default_backend() == "cpu" else 1 << 16, max(32, 1 << (n // 8 - 1).bit_length()))


def run_chains(key: Array, plan: Plan, settings: Settings, table: Table, m: int) -> Chained:
    """`m` chains under vmap: on a CPU, as many at a time as fit its cache."""
    cells = (len(settings.owner) + 8) * table.x.shape[1]
    lanes = max(1, (1 << 17) // cells) if jax.default_backend() == "cpu" else m
    chains = map_in_batches(lambda key: run_chain(key, plan, settings, table), jax.random.split(key, m), lanes)
    status = require(~(chains.events & int(Event.THIN)).any(), Status.UNRELIABLE)
    status = require(~(chains.events & int(Event.UNFINISHED)).any(), Status.NOT_CONVERGED, status)
    finite = jnp.isfinite(chains.values).all() & ~(chains.events & int(Event.NOT_FINITE)).any()
    return Chained(chains.values.mT, chains.trace, require(finite, Status.NOT_IDENTIFIED, status))
