"""Orthonormal columns in place of the formula's, so that neither units nor near collinearity reach the kernels."""

from typing import NamedTuple

import numpy as np

from jaxmiss.errors import InputError, listing
from jaxmiss.models.mixed.dataset import Dataset, Encoded
from jaxmiss.models.mixed.layout import Arrays
from jaxmiss.tables.formula.grouped import parents
from jaxmiss.tables.formula.model_frame import independent

CELLS_AT_ONCE = 1 << 17


def _pieces(columns: np.ndarray) -> list[np.ndarray]:
    """Stretches of rows that fit the cache. BLAS is several times slower on a whole, very flat matrix."""
    step = max(512, CELLS_AT_ONCE // len(columns) ** 2)
    return [columns[:, start : start + step] for start in range(0, columns.shape[1], step)]


def _transformed(transform: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """T' `columns`, in their place."""
    for piece in _pieces(columns):
        piece[:] = transform.T @ piece
    return columns


def orthonormal(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `columns` (k, n) are independent of earlier ones, and an upper triangular T such that the rows of
    T' columns[keep] are orthonormal in the mean.
    """
    gram = sum(piece @ piece.copy().T for piece in _pieces(columns)) / columns.shape[1]
    keep = np.ones(len(columns), bool)
    size = np.sqrt(np.diagonal(gram))
    if size.all() and np.linalg.eigvalsh(gram / np.outer(size, size))[0] > 1e-7:
        return keep, np.linalg.inv(np.linalg.cholesky(gram).T)
    keep = independent(columns)
    return keep, np.linalg.inv(np.linalg.qr(columns[keep].T, mode="r") / np.sqrt(columns.shape[1]))


def spans(basis: np.ndarray, columns: np.ndarray) -> bool:
    """Whether `columns` (j, n) are combinations of the rows of `basis`, which are orthonormal in the mean."""
    rest = columns - (columns @ basis.T / basis.shape[1]) @ basis
    return bool((np.linalg.norm(rest, axis=1) <= 1e-6 * np.linalg.norm(columns, axis=1)).all())


def same_groups(first: np.ndarray, second: np.ndarray) -> bool:
    return first.max() == second.max() and parents(first, second) is not None


def refuse_repeated_effects(data: Dataset, arrays: Arrays) -> None:
    """Refuse random effects that the fixed effects, or other random ones, already hold."""
    for j, (term, z) in enumerate(zip(data.terms, arrays.z, strict=True)):
        name, codes, count = term.grouping.name, term.grouping.codes, term.grouping.count
        if count * len(z) <= len(arrays.x) and all(spans(arrays.x, z * (codes == group)) for group in range(count)):
            raise InputError(f"The fixed effects already fit each {name!r} on its own. Make it fixed or random.")
        for other in data.terms[:j]:
            if "Intercept" in term.names and "Intercept" in other.names and same_groups(codes, other.grouping.codes):
                raise InputError(f"{other.grouping.name!r} and {name!r} are the same groups. Keep one of them.")


class Basis(NamedTuple):
    """What the kernels' values are in the formula's terms: beta = shift + fixed @ theirs, and so on."""

    shift: np.ndarray  # (p,), of the columns not aliased
    fixed: np.ndarray  # (p, p)
    random: tuple[np.ndarray, ...]  # (q, q) for each term
    scale: float  # of y
    weight: float  # the mean weight


def random_bases(data: Dataset, encoded: Encoded) -> list[np.ndarray]:
    """The `orthonormal` transform of each random term."""
    bases = []
    for term, z in zip(data.terms, encoded.z, strict=True):
        keep, basis = orthonormal(z)
        if not keep.all():
            names = listing(name for name, kept in zip(term.names, keep, strict=True) if not kept)
            raise InputError(f"The random effects {names} of {term.grouping.name!r} are zero, or repeat earlier ones.")
        bases.append(basis)
    return bases


def condition(data: Dataset) -> tuple[Arrays, np.ndarray, Basis]:
    """The kernels' columns, with y as its standardised least-squares residual; which are not aliased; the basis."""
    encoded = data.encode()
    columns = np.vstack([encoded.x, data.y - encoded.offset])
    keep, transform = orthonormal(columns)
    if not keep[:-1].any():
        raise InputError("Every fixed term of the formula is zero in the rows used.")
    if not keep[-1]:
        raise InputError(
            f"The fixed effects fit all {data.n} values of {data.formula.fixed.response_text!r} exactly, so no "
            "variance is left to model."
        )
    transform[:, -1] *= np.sign(transform[-1, -1])
    columns, scale = _transformed(transform, columns if keep.all() else columns[keep]), 1 / transform[-1, -1]
    bases, mean_weight = random_bases(data, encoded), 1.0 if data.weight is None else float(data.weight.mean())
    arrays = Arrays(
        columns[:-1],
        columns[-1],
        None if data.weight is None else data.weight / mean_weight,
        [_transformed(basis, z) for basis, z in zip(bases, encoded.z, strict=True)],
        [term.grouping.codes for term in data.terms],
        data.visits.schedule if data.visits else None,
    )
    shift, fixed = -scale * transform[:-1, -1], scale * transform[:-1, :-1]
    return arrays, keep[:-1], Basis(shift, fixed, tuple(scale * basis for basis in bases), scale, mean_weight)
