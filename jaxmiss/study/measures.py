"""Performance measures with their Monte Carlo errors, after Morris, White and Crowther (2019).

They are built from running sums, one chunk at a time, so memory does not grow with the number of replicates.
"""

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxmiss.kernels.numerics.status import Status
from jaxmiss.study.estimates import ACCURACIES, STATUSES

COLUMNS = ["method", "term", "truth", "estimate", "std_error", "covered", "rejected", "status", *ACCURACIES]


def _status_codes(column: pa.ChunkedArray) -> np.ndarray:
    array = column.combine_chunks()
    return np.array([STATUSES.index(label) for label in array.dictionary.to_pylist()])[array.indices.to_numpy()]


class Tally:
    """Sums over one scenario's replicates, per method and term."""

    def __init__(self) -> None:
        self._rows: pd.DataFrame | None = None
        self._sums: dict[str, np.ndarray] = {}

    def _add(self, name: str, values: np.ndarray) -> None:
        # Adding replicate by replicate gives the same rounding wherever the chunks were cut.
        if values.dtype == bool:
            self._sums[name] = self._sums.get(name, 0) + np.count_nonzero(values, axis=0)
        else:
            values[0] += self._sums.get(name, 0.0)
            self._sums[name] = values.sum(0) if values.shape[1] > 1 else values.cumsum(0)[-1]

    @np.errstate(over="ignore")  # errors beyond 1e77 leave only the Monte Carlo errors of squares unknown
    def add(self, table: pa.Table, replicates: int) -> None:
        """Count in a chunk with the `COLUMNS`, holding that many replicates."""
        if self._rows is None:
            self._rows = pd.DataFrame(table.slice(0, table.num_rows // replicates).select(COLUMNS[:3]).to_pydict())

        def grid(name: str) -> np.ndarray:
            return table[name].cast(pa.float64()).to_numpy().reshape(replicates, -1)

        status = _status_codes(table["status"]).reshape(replicates, -1)
        for code in Status:
            self._add(code.label, status == code)
        scored = status <= Status.UNRELIABLE
        error = np.where(scored, grid("estimate") - self._rows["truth"].to_numpy(), 0.0)
        variance = np.where(scored, grid("std_error") ** 2, 0.0)
        self._add("absolute", np.abs(error))
        for name in set(ACCURACIES) & set(table.column_names):
            share = np.where(scored, grid(name), 0.0)
            self._add(f"{name}2", share * share)
            self._add(name, share)
        for name, values in {"e4": (error * error) ** 2, "e2": error * error, "e1": error}.items():
            self._add(name, values)
        for name, values in {"v2": variance * variance, "v1": variance}.items():
            self._add(name, values)
        for name in ("covered", "rejected"):
            self._add(name, np.where(scored, grid(name), 0.0))

    def summary(self) -> pd.DataFrame:
        """The measures. Where no replicate was scored they are NaN, never zero."""
        assert self._rows is not None
        sums = self._sums
        scored = sums["ok"] + sums["boundary"] + sums["unreliable"]
        n, spare = np.where(scored > 0, scored, np.nan), np.where(scored > 1, scored - 1, np.nan)

        def variance(first: str, second: str) -> np.ndarray:
            return np.maximum(np.where(np.isinf(sums[second]), np.nan, sums[second]) - sums[first] ** 2 / n, 0) / spare

        with np.errstate(all="ignore"):
            empirical, rmse, model = np.sqrt([variance("e1", "e2"), sums["e2"] / n, sums["v1"] / n])
            measures = {
                "bias": (sums["e1"] / n, empirical / np.sqrt(n)),
                "empirical_se": (empirical, empirical / np.sqrt(2 * spare)),
                "model_se": (model, np.sqrt(variance("v1", "v2") / n) / (2 * model)),
                "rmse": (rmse, np.sqrt(variance("e2", "e4") / n) / (2 * rmse)),
            }
            for name, count in (("coverage", "covered"), ("power", "rejected")):
                share = sums[count] / n
                measures[name] = (share, np.sqrt(share * (1 - share) / n))
            size = self._rows["truth"].abs().replace(0, np.nan).to_numpy()
            measures["relative_error"] = sums["absolute"] / n / size, np.sqrt(variance("absolute", "e2") / n) / size
            measures |= {
                name: (sums[name] / n, np.sqrt(variance(name, f"{name}2") / n)) for name in ACCURACIES if name in sums
            }
        columns = {"n_ok": scored, "n_failed": sums["not_converged"] + sums["not_identified"]}
        for name, (value, error) in measures.items():
            columns |= {name: value, f"{name}_mcse": error}
        columns |= {f"n_{label}": sums[label] for label in STATUSES[1:]}
        return pd.concat([self._rows, pd.DataFrame(columns)], axis=1)
