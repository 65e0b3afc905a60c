"""The normal data model."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from jax import Array
from pydantic import Field

from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.study import schema
from jaxmiss.study.source import Source, column_names, covariance


class NormalData(schema.Data):
    n: schema.Rows
    mean: Annotated[list[schema.Number], Field(min_length=1, max_length=schema.MAX_COLUMNS)]
    sd: schema.Positive | list[schema.Positive] = 1.0
    correlation: float | list[list[float]] = 0.0
    columns: schema.Names | None = None


@dataclass(frozen=True)
class _Generate:
    n: int

    def __call__(self, key: Array, parameters: tuple[Array, Array]) -> Array:
        mean, factor = parameters
        return (mean[:, None] + linalg.transform(factor, random.normal(key, (len(mean), self.n)))).T


def normal(values: dict[str, Any]) -> Source:
    section = schema.parse(NormalData, values, "data.")
    mean, cov = np.array(section.mean), covariance(len(section.mean), section.sd, section.correlation)
    columns = column_names(section.columns, len(mean))
    identity = {"model": "normal", "n": section.n, "mean": mean.tolist(), "cov": cov.tolist()}
    resolved = section.model_dump() | {"columns": columns}
    parameters = mean, np.linalg.cholesky(cov)
    return Source(_Generate(section.n), parameters, section.n, columns, (mean, cov), section.truth, identity, resolved)
