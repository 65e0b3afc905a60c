"""``jm.little_test``."""

from typing import Any

import numpy as np

from jaxmiss.batch.effort import call, is_small
from jaxmiss.errors import InputError
from jaxmiss.kernels.missing import little
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.multivariate import moments
from jaxmiss.models.multivariate.normal_model import NormalData
from jaxmiss.models.result import status_label
from jaxmiss.models.significance import TestResult
from jaxmiss.tables.frames import Columns

MAX_ITERATIONS = 10_000


def little_test(data: Any, columns: Columns = None) -> TestResult:
    """Little's test that the gaps in `columns` (default: all) are completely at random.

    It compares each missingness pattern's means with the EM estimates. A small p-value speaks against MCAR. No
    test can tell MAR from MNAR.
    """
    _, names, values = moments.read(data, columns)
    prepared = NormalData.of(values, names)
    prepared.require_columns()
    em = prepared.fit(0.0, standard_errors=False, max_iterations=MAX_ITERATIONS)
    if singular := prepared.singular_note(em.unexplained):
        raise InputError(f"{singular[0]} The test needs a covariance it can invert; leave one out with `columns`.")
    fitted = em.mean, em.cov, em.status
    result = call(little.little_test, prepared.x, prepared.incomplete, fitted, hasty=is_small(prepared.x))
    notes, status = list(prepared.notes), Status.OK
    if em.iterations >= MAX_ITERATIONS:
        notes, status = [*notes, "EM did not converge: too much is missing."], Status.NOT_CONVERGED
    if result.df == 0:
        notes.append("No column is observed in two missingness patterns, so there is nothing to test.")
    statistic = float(np.where(result.df > 0, result.statistic, 0.0))
    label = status_label(status, notes)
    return TestResult("Little's MCAR test", statistic, int(result.df), float(result.pvalue), label, tuple(notes))
