"""The logistic data model: normal or binary covariates, and a 0/1 response ``y`` as the last column."""

from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from jaxmiss.errors import InputError, check_choice
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.study import schema
from jaxmiss.study.families.normal import NormalData
from jaxmiss.study.source import Source, column_names, covariance


class LogisticData(NormalData):
    beta: list[schema.Number]
    binary: dict[str, Annotated[float, Field(gt=0, lt=1)]] = Field(default_factory=dict)
    shift: dict[str, dict[str, schema.Number]] = Field(default_factory=dict)


@dataclass(frozen=True)
class _Generate:
    n: int
    binary: tuple[int, ...]

    def __call__(self, key: Array, parameters: tuple[Array, ...]) -> Array:
        mean, factor, thresholds, mixing, beta = parameters
        normals = random.normal(key, (len(beta), self.n))
        x = mean[:, None] + linalg.transform(factor, normals[1:])
        for j, threshold in zip(self.binary, thresholds, strict=True):
            x = x.at[j].set(normals[1 + j] < threshold)
        x = linalg.transform(mixing, x)
        y = jax.scipy.special.ndtr(normals[0]) < jax.nn.sigmoid(beta[0] + beta[1:] @ x)
        return jnp.vstack([x, y]).T


def logistic(values: dict[str, Any]) -> Source:
    from scipy.special import ndtri

    section = schema.parse(LogisticData, values, "data.")
    n, p = section.n, len(section.mean)
    columns, cov = column_names(section.columns, p), covariance(p, section.sd, section.correlation)
    if len(section.beta) != p + 1:
        raise InputError(f"data.beta needs {p + 1} values, the intercept and one per column, not {len(section.beta)}.")
    if "y" in columns:
        raise InputError("data.columns cannot hold 'y', which names the response.")
    for name in [*section.binary, *section.shift, *(source for row in section.shift.values() for source in row)]:
        check_choice("column in data.binary or data.shift", name, columns)
    binary, effects = tuple(map(columns.index, section.binary)), np.zeros((p, p))
    for target, row in section.shift.items():
        effects[columns.index(target), list(map(columns.index, row))] = list(row.values())
    if np.triu(effects).any() or effects[list(binary)].any():
        raise InputError("data.shift may only move a continuous column by columns that come before it.")
    if any(np.count_nonzero(cov[j]) > 1 for j in binary):
        raise InputError("Binary columns must have correlation 0 with the others. Relate them with data.shift.")
    thresholds, mixing = ndtri(np.array(list(section.binary.values()))), np.linalg.inv(np.eye(p) - effects)
    parameters = np.array(section.mean), np.linalg.cholesky(cov), thresholds, mixing, np.array(section.beta)
    identity = {"model": "logistic", "n": n, "binary": binary, "values": [a.tolist() for a in parameters]}
    resolved, generate, beta = section.model_dump() | {"columns": columns}, _Generate(n, binary), parameters[-1]
    return Source(
        generate, parameters, n, [*columns, "y"], None, section.truth, identity, resolved, beta=beta, binary=binary
    )
