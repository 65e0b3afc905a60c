"""Henderson's equations at the fitted variances, row by row: the basis of BLUPs, predictions and diagnostics.

In the kernels' units, W holds the random effects' columns scaled to unit variance, and then the fixed effects'.
Its rows are multiplied by the inverse root of the residual covariance. The unknowns solve (W'W + D) u = W'y, where D
is the identity on the random effects. Everything here is sparse but C, the inverse left once the blocks are gone.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxmiss.kernels.mixed.structures import Residual
from jaxmiss.models.mixed.problem import Problem

CELLS_AT_ONCE = 1 << 22

between = jax.jit(Residual.between, static_argnums=0)


class Split(NamedTuple):
    """Rows of W's width: their inner part, and the rest less what the inner part explains of it."""

    inner: Any
    rest: Any


def row_products(left: Any, matrix: np.ndarray, right: Any) -> np.ndarray:
    """The diagonal of ``left @ matrix @ right.T`` for sparse rows."""
    step = max(1, CELLS_AT_ONCE // len(matrix))
    pieces = [slice(start, start + step) for start in range(0, left.shape[0], step)]
    return np.concatenate([right[piece].multiply(left[piece] @ matrix).sum(1) for piece in pieces])


def block_diagonal(blocks: np.ndarray) -> Any:
    count, size = blocks.shape[:2]
    if not size:
        return sparse.csr_array((0, 0))
    return sparse.bsr_array((blocks, np.arange(count), np.arange(count + 1))).tocsr()


class Equations:
    """`factors` replaces the fitted factors of the terms' covariances, in the formula's order."""

    def __init__(self, problem: Problem, fit: Any, factors: list[np.ndarray] | None = None) -> None:
        arrays, (model, _, order, _, homes) = problem.arrays, problem.layout
        self.problem, self.variance = problem, float(fit.variance)
        self.factors = factors or [model.factors(fit.theta)[order.index(j)] for j in range(len(order))]
        self.residual = np.append(1.0, fit.theta[model.residual_part]).reshape(
            model.residual.arms if model.residual else 1, -1
        )
        self.blocks = max((int(block.max()) + 1 for block, _ in homes), default=0)
        self.inner, offset = self.blocks * model.q, 0
        index = {}
        for j, term, (block, copy) in zip(order, model.inner, homes, strict=False):
            index[j] = (block * model.q + offset + copy * term.q)[:, None] + np.arange(term.q)
            offset += term.q * term.groups
        self.random = self.inner
        for j, term in zip(order[len(homes) :], model.outer, strict=True):
            index[j] = self.random + np.arange((arrays.codes[j].max() + 1) * term.q).reshape(-1, term.q)
            self.random += index[j].size
        self.index = [index[j] for j in range(len(order))]  # (groups, q): where each term's effects lie
        self.width = self.random + len(arrays.x)
        self.plain = self.rows(arrays.x, arrays.z, arrays.codes)
        self.whitener = self._whitener()
        self.w, self.y = self.whitener @ self.plain, self.whitener @ arrays.y
        self._eliminate(model.q)
        self.effects = self.solve(self.w.T @ self.y)
        self.residuals = self.y - self.w @ self.effects

    def rows(self, x: np.ndarray, z: list[np.ndarray], codes: list[np.ndarray]) -> Any:
        """Rows of W before they are whitened. A code of -1 stands for an average group."""
        n = x.shape[1]
        columns = [*(index[code] for index, code in zip(self.index, codes, strict=True))]
        values = [(f.T @ own * (code >= 0)).T for f, own, code in zip(self.factors, z, codes, strict=True)]
        column = np.hstack([*columns, np.broadcast_to(np.arange(self.random, self.width), x.T.shape)])
        starts = np.arange(n + 1) * column.shape[1]
        return sparse.csr_array((np.hstack([*values, x.T]).ravel(), column.ravel(), starts), (n, self.width))

    def _whitener(self) -> Any:
        arrays, n = self.problem.arrays, len(self.problem.arrays.y)
        roots = sparse.diags_array(np.ones(n) if arrays.weight is None else np.sqrt(arrays.weight)).tocsr()
        if arrays.schedule is None:
            return roots
        structure, subject, visit, arm = arrays.schedule
        order, counts = np.lexsort((visit, subject)), np.bincount(subject)
        self.members = np.full((len(counts), counts.max()), -1)  # each subject's rows, by visit
        self.members[np.arange(counts.max()) < counts[:, None]] = order
        times, (row, column) = visit[self.members], np.broadcast_arrays(self.members[:, :, None], self.members[:, None])
        cov = np.asarray(
            between(structure, self.residual, times[:, :, None], times[:, None], arm[self.members[:, :1, None]])
        )
        real = (row >= 0) & (column >= 0)
        inverse = np.linalg.inv(np.linalg.cholesky(np.where(real, cov, np.eye(counts.max()))))
        real &= np.tri(counts.max(), dtype=bool)
        return sparse.csr_array((inverse[real], (row[real], column[real])), (n, n)) @ roots

    def _eliminate(self, q: int) -> None:
        inner, rest = self.w[:, : self.inner], self.w[:, self.inner :]
        gram, blocks = (inner.T @ inner).tocoo(), np.tile(np.eye(q), (self.blocks, 1, 1))
        blocks.reshape(self.inner, q)[gram.row, gram.col % max(q, 1)] += gram.data
        self.block_inverse, cross = block_diagonal(np.linalg.inv(blocks)), inner.T @ rest
        self.explained = self.block_inverse @ cross
        self.is_outer = np.arange(self.inner, self.width) < self.random
        self.schur = (rest.T @ rest - cross.T @ self.explained).toarray() + np.diag(self.is_outer)
        self.c = np.linalg.inv(self.schur)

    def split(self, rows: Any) -> Split:
        inner = rows[:, : self.inner]
        return Split(inner, (rows[:, self.inner :] - inner @ self.explained).tocsr())

    def solve(self, right: np.ndarray, c: np.ndarray | None = None) -> np.ndarray:
        """(W'W + D)^-1 `right`; with `c` = `given_fixed`, as if the fixed effects were known."""
        inner = right[: self.inner]
        rest = (self.c if c is None else c) @ (right[self.inner :] - self.explained.T @ inner)
        return np.concatenate([self.block_inverse @ inner - self.explained @ rest, rest])

    @property
    def fixed_cov(self) -> np.ndarray:
        return self.c[np.ix_(~self.is_outer, ~self.is_outer)]

    @property
    def given_fixed(self) -> np.ndarray:
        """C if the fixed effects were known."""
        result, outer = np.zeros_like(self.c), np.ix_(self.is_outer, self.is_outer)
        result[outer] = np.linalg.inv(self.schur[outer])
        return result

    def products(self, left: Split, right: Split, c: np.ndarray | None = None) -> np.ndarray:
        """The diagonal of ``left (W'W + D)^-1 right'``."""
        inner = (left.inner @ self.block_inverse).multiply(right.inner).sum(1)
        return inner + row_products(left.rest, self.c if c is None else c, right.rest)

    def leverages(self, rows: Any) -> np.ndarray:
        parts = self.split(rows)
        return self.products(parts, parts)

    def hat(self, rows: Any) -> np.ndarray:
        """``rows (W'W + D)^-1 rows'``, for a few rows."""
        inner, rest = self.split(rows)
        return (inner @ self.block_inverse @ inner.T).toarray() + rest @ (rest @ self.c).T

    def less_random(self, columns: np.ndarray) -> np.ndarray:
        """Whitened `columns` (n, j) less their own BLUPs, which is V^-1 times them."""
        return columns - self.w @ self.solve(self.w.T @ columns, self.given_fixed)

    @property
    def x(self) -> np.ndarray:
        """The whitened fixed columns (n, p)."""
        return self.w[:, self.random :].toarray()


def indicators(codes: np.ndarray, values: np.ndarray | None = None) -> Any:
    """The sparse matrix (groups, n) that sums rows by group, each times its value."""
    return sparse.csr_array((np.ones(len(codes)) if values is None else values, (codes, np.arange(len(codes)))))
