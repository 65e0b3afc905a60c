"""``jm.maximize``: maximum likelihood by gradients, for any JAX log-likelihood.

The optimiser runs in rounds. Before each, the Hessian rescales the problem to unit curvature, with the Newton
step as the unit of length, so neither a learning rate nor the test of convergence depends on the data's units.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.errors import InputError, check_between, check_integer
from jaxmiss.kernels.numerics.mapping import map_in_batches
from jaxmiss.kernels.numerics.optimize import Minimum, bfgs, descend
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.constraints import Parameters
from jaxmiss.models.fit import Fit
from jaxmiss.models.result import status_label

MAX_PARAMETERS = 2000
ROUND = 500
FLAT = 1e-10  # an eigenvalue of the Hessian, scaled to a unit diagonal


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MaximumFit(Fit):
    """`optimum` holds the estimates laid out like the start."""

    optimum: Any
    evaluations: int


class _Local(NamedTuple):
    """The negative log-likelihood around a point."""

    value: float
    basis: np.ndarray  # directions of unit curvature, as columns
    distance: float  # the length of the Newton step in that basis, that is, in standard errors
    newton: np.ndarray
    lowest: float  # the smallest scaled eigenvalue

    @classmethod
    def of(cls, value: Any, gradient: np.ndarray, hessian: np.ndarray) -> "_Local":
        scale = np.sqrt(np.abs(np.diagonal(hessian)))
        scale = np.where(scale > 1e-150, scale, 1.0)
        eigenvalues, vectors = np.linalg.eigh((hessian + hessian.T) / (2 * np.outer(scale, scale)))
        sizes = np.where(np.abs(eigenvalues) > FLAT, np.abs(eigenvalues), 1.0)
        basis = vectors / np.sqrt(sizes) / scale[:, None]
        slope = gradient @ basis
        return cls(float(value), basis, float(np.linalg.norm(slope)), -basis @ slope, eigenvalues[0])


def maximize(
    loglik: Callable[[Any], Array],
    start: Any,
    *,
    constraints: Any = None,
    optimizer: Any = None,
    tolerance: float = 1e-6,
    max_evaluations: int = 50_000,
    nobs: int | None = None,
) -> MaximumFit:
    """Maximise ``loglik(parameters)`` from `start`, a pytree of arrays such as a dict.

    `constraints` is laid out like `start` and names ``"positive"``, ``"probability"`` or ``"covariance"``; a dict
    may omit the free entries. `optimizer` is an optax optimiser, or None for BFGS. The search ends within
    `tolerance` standard errors of the maximum. Standard errors come from the Hessian. `nobs` is only for BIC.
    """
    check_between("tolerance", tolerance, 0, 1)
    check_integer("max_evaluations", max_evaluations, 1, 10**9)
    if not callable(loglik) or not (optimizer is None or hasattr(optimizer, "update")):
        raise InputError("loglik must be a function, and optimizer an optax optimiser such as optax.adam(1e-2).")
    parameters = Parameters(start, constraints)
    size = check_integer("The number of parameters", parameters.size, 1, MAX_PARAMETERS)

    def objective(free: Array) -> Array:
        value = jnp.asarray(loglik(parameters.tree(free)), float)
        if value.shape != ():
            raise InputError(f"loglik must return one number, not shape {value.shape}. Sum over the observations.")
        return -value

    @jax.jit
    def derivatives(free: Array) -> tuple[Array, Array, Array]:
        (value, gradient), change = jax.linearize(jax.value_and_grad(objective), free)
        return value, gradient, map_in_batches(lambda v: change(v)[1], jnp.eye(size), 8)

    @jax.jit
    def search(free: Array, basis: Array, distance: Array, caution: Array, budget: Array) -> Minimum:
        """`caution` shortens both steps of fixed length and steps proportional to the gradient."""
        length = distance * caution

        def scaled(z: Array) -> Array:
            return objective(free + length * (basis @ z)) / (length * distance)

        limits: dict[str, Any] = {
            "tolerance": (tolerance * caution / distance) ** 2 / 200,
            "max_evaluations": budget,
        }
        found = (
            bfgs(scaled, jnp.zeros(size), **limits)
            if optimizer is None
            else descend(scaled, jnp.zeros(size), optimizer, **limits)
        )
        return found._replace(x=free + length * (basis @ found.x))

    def examine(free: np.ndarray) -> _Local | None:
        parts = jax.device_get(derivatives(free))
        return _Local.of(*parts) if all(np.isfinite(part).all() for part in parts) else None

    free, evaluations, stalls = np.zeros(size), 0, 0
    try:
        local = examine(free)
    except jax.errors.JAXTypeError as error:
        raise InputError(
            "loglik must be written in jax.numpy, and must not branch on its parameters' values."
        ) from error
    if local is None:
        raise InputError("loglik or its derivatives are not finite at the start. Check the start and the constraints.")
    while local.distance > tolerance and evaluations < max_evaluations and stalls < 3:
        budget = min(ROUND, max_evaluations - evaluations)
        found = jax.device_get(search(free, local.basis, local.distance, 0.03**stalls, budget))
        evaluations += int(found.evaluations)
        there = examine(found.x)
        if there is not None and (there.value < local.value or there.distance < local.distance / 2):
            free, local, stalls = found.x, there, 0
        else:
            stalls += 1

    status, notes = _verdict(local, tolerance, evaluations, lambda step: examine(free + step))
    optimum, estimates, jacobian = jax.device_get(
        jax.jit(lambda v: (parameters.tree(v), parameters.vector(v), jax.jacfwd(parameters.vector)(v)))(free)
    )
    root = jacobian @ local.basis
    return MaximumFit(
        title="Maximum likelihood by gradients",
        terms=parameters.terms,
        status=status_label(status, notes),
        notes=tuple(notes),
        nobs=None if nobs is None else check_integer("nobs", nobs, 1, 2**62),
        llf=-local.value,
        optimum=optimum,
        evaluations=evaluations,
        _estimates=estimates,
        _covariance=np.full(size, np.nan) if status == Status.NOT_IDENTIFIED else root @ root.T,
        _links=parameters.links,
        _free_parameters=size,
    )


def _verdict(
    local: _Local, tolerance: float, evaluations: int, examine: Callable[[np.ndarray], _Local | None]
) -> tuple[Status, list[str]]:
    """Whether the search ended at a proper maximum."""
    # Rounding in the log-likelihood hides the last sqrt(eps |loglik|) standard errors from any line search.
    if local.distance > max(tolerance, 1e-7 * np.sqrt(abs(local.value))):
        return Status.NOT_CONVERGED, [
            f"After {evaluations} evaluations the maximum is about {local.distance:.2g} standard errors away, or there "
            "is none. Raise max_evaluations, or try another start or optimiser."
        ]
    if local.lowest <= FLAT:
        return Status.NOT_IDENTIFIED, [
            "The log-likelihood is flat or curves upward in some direction here: a parameter is redundant, or this "
            "is a saddle point. Remove the parameter, or try another start."
        ]
    # At a true maximum the curvature is the same a Newton step further on. Toward a limit it keeps vanishing.
    further = examine(local.newton)
    if further is None or np.abs(np.log((further.basis**2).sum(1) / (local.basis**2).sum(1))).max() > 0.1:
        return Status.NOT_IDENTIFIED, [
            "The log-likelihood rises toward a limit: a parameter runs to infinity or to the edge of its constraint. "
            "Fix that parameter, or add a penalty."
        ]
    return Status.OK, []
