"""``jm.ni_test``: does one covariate's missingness depend on the other incomplete covariates?"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxmiss.errors import InputError, listing
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.kernels.regression import model as joint
from jaxmiss.kernels.regression.logistic import fit_logistic
from jaxmiss.models.regression.estimation import Estimation
from jaxmiss.models.regression.fitting import make_request
from jaxmiss.models.result import status_label
from jaxmiss.models.significance import TestResult, holm
from jaxmiss.report.document import Document


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class NITest(TestResult):
    """The most significant column's test, with its Holm-adjusted p-value.

    `table` has each column's likelihood-ratio test, and `wald` a test of each other column within it.
    """

    table: pd.DataFrame
    wald: pd.DataFrame

    def _document(self) -> Document:
        return replace(super()._document(), tables={"Columns": self.table})


@partial(jax.jit, static_argnames="model")
def _fits(model: joint.Model, data: joint.Data, state: Any, keep: Array) -> tuple[Array, ...]:
    """Each indicator's regression among the rows that have the other columns, with and without those columns."""
    rows, basis, _ = joint.prepare(model, data, state, keep, 0.0)
    seen, own = joint.observed(rows), joint.own_features(model, rows)
    features = joint.features(model, joint.filled(rows), basis)

    def fit(mask: Array, y: Array) -> tuple[Array, ...]:
        weight = rows.weight * joint.others_observed(seen, y)
        found = fit_logistic(features * mask[:, None], y.astype(float), weight)
        llf = weight @ jax.nn.log_sigmoid(jnp.where(y, found.eta, -found.eta))
        return found.beta, found.cov, llf, (weight * jnp.abs(found.drift)).max() > 0.5, weight.sum(), weight @ ~y

    masks = np.stack([~own, np.broadcast_to(~own.any(0), own.shape)], 1)
    return jax.lax.map(lambda inputs: jax.vmap(fit, (0, None))(*inputs), (masks, seen))


def ni_test(formula: str, data: Any) -> NITest:
    """Test whether the gaps in each incomplete covariate of `formula` depend on the other incomplete ones.

    Among the rows that have all the others, each covariate's indicator of being observed is regressed on the response
    and every other covariate. Rejection means that the ignorable fit may be biased, and suggests ``mechanism="ni"``.
    It cannot confirm NI-, since dependence on a value itself cannot be tested.
    """
    from scipy.special import chdtrc

    estimation = Estimation(make_request(formula, data, linear=None, mechanism="ni")[0])
    rebuild, model, arrays = estimation.encoding.rebuild, estimation.kernel.model, estimation.arrays
    names = rebuild.modelled
    if len(names) < 2:
        raise InputError("The test needs two incomplete covariates. With one, NI- is the same as MAR.")
    beta, cov, llf, separated, rows, gaps = jax.device_get(_fits(model, *arrays[:3]))
    own, testable = joint.own_features(model, arrays.data), (gaps[:, 0] > 0) & (gaps[:, 0] < rows[:, 0])
    if not testable.any():
        raise InputError("No covariate has both gaps and values among the rows that have all the others.")
    statistic, df = np.where(testable, np.maximum(2 * (llf[:, 0] - llf[:, 1]), 0), np.nan), own.sum() - own.sum(1)
    columns = {"rows": rows[:, 0].astype(int), "gaps": gaps[:, 0].astype(int), "statistic": statistic, "df": df}
    table = pd.DataFrame(columns, pd.Index(names, name="column")).assign(p_value=chdtrc(df, statistic))
    table = table.assign(p_holm=holm(table["p_value"].to_numpy()), separated=separated[:, 0] & testable)
    pairs = {}
    for j, other in np.argwhere(~np.eye(len(names), dtype=bool)):
        b, v = beta[j, 0, own[other]], cov[j, 0][np.ix_(own[other], own[other])]
        value = b @ np.linalg.pinv(v) @ b if testable[j] and not separated[j, 0] else np.nan
        pairs[names[j], names[other]] = value, len(b), chdtrc(len(b), value)
    wald = pd.DataFrame(
        pairs.values(), pd.MultiIndex.from_tuples(pairs, names=["column", "on"]), ["statistic", "df", "p_value"]
    )
    notes = [f"No gaps in {listing(table.index[~testable])} where all the others are observed."] * (not testable.all())
    if table["separated"].any():
        notes.append(f"The gaps of {listing(table.index[table['separated']])} are separated, so those tests are rough.")
    strongest = table.loc[table["p_value"].idxmin()]
    return NITest(
        f"Test that gaps do not depend on other incomplete covariates, strongest for {strongest.name!r}",
        float(strongest["statistic"]),
        int(strongest["df"]),
        float(strongest["p_holm"]),
        status_label(Status.UNRELIABLE * bool(strongest["separated"]), notes),
        tuple(notes),
        table=table.reindex(estimation.encoding.incomplete),
        wald=wald.assign(p_holm=holm(wald["p_value"].to_numpy())),
    )
