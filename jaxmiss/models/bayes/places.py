"""The columns that place rows in space or in time, as the sites of a Gaussian process."""

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, counted, listing
from jaxmiss.kernels.bayes.problem import Sites
from jaxmiss.kernels.bayes.processes import NUGGET, correlation, distances
from jaxmiss.tables import frames

MAX_SITES = 2000
MAX_TIMES = 100_000


class Space:
    """The distinct places of a frame's rows. The sampler sees them in units of their root mean square distance."""

    def __init__(self, frame: pd.DataFrame, names: list[str], kind: str) -> None:
        self.names, self.kind = names, kind
        self.sites, self.index = np.unique(self.read(frame), axis=0, return_inverse=True)
        self.count = len(self.sites)
        if not 3 <= self.count <= MAX_SITES:
            raise InputError(
                f"{listing(names)} give {counted(self.count, 'place')}, and a spatial effect takes from 3 to "
                f"{MAX_SITES:,}, since its time grows as their cube. Rows may share a place, so rounding reduces them."
            )
        self.unit = float(np.sqrt(2 * self.sites.var(0).sum()))

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        """(n, dimensions)."""
        return frames.numbers(frame, frames.select(frame.columns, self.names))

    def _scaled(self, places: np.ndarray) -> np.ndarray:
        return ((places - self.sites.mean(0)) / self.unit).T

    def padded(self) -> Sites:
        """The spare sites lie so far off that they are independent of all others."""
        spare = np.tile(1e9 * np.arange(1, -self.count % 16 + 1), (len(self.names), 1))
        return Sites(frames.pad_rows(self.index, 0), np.hstack([self._scaled(self.sites), spare]))

    def labels(self) -> pd.Index:
        return pd.MultiIndex.from_arrays(self.sites.T, names=self.names)

    def extend(self, values: np.ndarray, parameters: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Kriging: the mean and variance (draws, n) at `places`, given each draw's `values` at the sites."""
        from scipy.linalg import cholesky, solve_triangular

        known = self._scaled(self.sites)
        among, between = distances(known, known), distances(known, self._scaled(places))
        means, variances = np.empty((2, len(values), len(places)))
        for j, (sd, reach) in enumerate(parameters):
            root = cholesky(correlation(self.kind, among / reach, np) + NUGGET * np.eye(self.count), lower=True)
            both = np.column_stack([values[j], correlation(self.kind, between / reach, np)])
            solved = solve_triangular(root, both, lower=True, check_finite=False)
            means[j] = solved[:, 0] @ solved[:, 1:]
            variances[j] = sd**2 * np.maximum(1 - (solved[:, 1:] ** 2).sum(0), 0)
        return means, variances


def _plain(column: pd.Series) -> pd.Series:
    return column.astype(object).infer_objects() if isinstance(column.dtype, pd.CategoricalDtype) else column


class Time:
    """The distinct times of a frame's rows. The sampler sees them in units of their median spacing."""

    kind = "level"

    def __init__(self, frame: pd.DataFrame, name: str) -> None:
        self.names, column = [name], _plain(frame[name])
        self.elapsed = column.dtype.kind == "m"
        self.dated = not self.elapsed and frames.kind(column) != "number"
        self.sites, self.index = np.unique(self.read(frame), axis=0, return_inverse=True)
        self.count = len(self.sites)
        if not 3 <= self.count <= MAX_TIMES:
            raise InputError(f"{name!r} has {counted(self.count, 'time')}; a level takes from 3 to {MAX_TIMES:,}.")
        self.unit = float(np.median(np.diff(self.sites[:, 0])))

    @property
    def step(self) -> str:
        """The unit, in words."""
        if not (self.dated or self.elapsed):
            return f"{self.unit:g}"
        lengths = {"day": self.unit, "hour": 24 * self.unit, "minute": 1440 * self.unit, "second": 86400 * self.unit}
        name = next((name for name, length in lengths.items() if length > 0.999), "second")
        return f"{lengths[name]:.4g} {name}{'s' * (round(lengths[name], 4) != 1)}"

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        """(n, 1): numbers as they are, and dates and durations as days."""
        name = frames.select(frame.columns, self.names)[0]
        column = _plain(frame[name])
        if self.elapsed:
            if column.dtype.kind != "m":
                raise InputError(f"The time column {name!r} held durations in the fit. Convert it by pd.to_timedelta.")
            column = column / pd.Timedelta(days=1)
        if not self.dated:
            return frames.numbers(column.to_frame(), [name])
        if isinstance(column.dtype, pd.PeriodDtype):
            column = column.dt.to_timestamp()
        dates = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
        if (bad := column.notna() & (dates.isna() | (column.dtype.kind in "fiub"))).any():
            raise InputError(
                f"The time column {name!r} holds {column[bad].tolist()[0]!r}. Give numbers or dates throughout; "
                "text must be in the order year-month-day, or be converted by pd.to_datetime."
            )
        return ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)[:, None]

    def padded(self) -> Sites:
        steps = np.diff(self.sites[:, 0], prepend=self.sites[0]) / self.unit
        length = -(-self.count // 64) * 64 if self.count < 1024 else frames.bucket(self.count)
        return Sites(frames.pad_rows(self.index, 0), np.pad(steps, (0, length - self.count)))

    def extend(self, values: np.ndarray, parameters: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `Space.extend`: a Brownian bridge between the sites, and a free walk beyond them."""
        known, times = self.sites[:, 0], times[:, 0]
        inside = np.clip(times, known[0], known[-1])
        after = np.searchsorted(known, inside).clip(1)
        span = known[after] - known[after - 1]
        part = (inside - known[after - 1]) / span
        length = span * part * (1 - part) + np.abs(times - inside)
        return values[:, after - 1] * (1 - part) + values[:, after] * part, parameters**2 * length / self.unit
