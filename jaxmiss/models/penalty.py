"""The ``penalty`` option of ``jm.logistic`` and ``jm.glmm``."""

from typing import Any

import numpy as np

from jaxmiss.errors import check_between


def check_penalty(penalty: Any) -> float:
    """The precision of the standardised slopes' prior."""
    flag = np.isscalar(penalty) and penalty in (True, False)
    return float(penalty) if flag else check_between("penalty", penalty, 0, 1e6)


def penalty_note(penalty: float) -> list[str]:
    return [f"Penalised: each standardised slope has a normal prior with variance {1 / penalty:g}."] if penalty else []
