"""A study's results, read from its folder."""

from collections.abc import Mapping
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxmiss.batch.devices import worker_count
from jaxmiss.batch.runner import run_in_order
from jaxmiss.errors import InputError, check_choice, check_integer
from jaxmiss.report import study_plots
from jaxmiss.report.study_view import StudyView
from jaxmiss.study import measures
from jaxmiss.study.config import Config, plain
from jaxmiss.study.estimates import read_chunk, read_seconds, settings_table
from jaxmiss.study.folder import Folder
from jaxmiss.study.plan import Plan

ZIP_REPLICATES = 2000


class StudyResult:
    """The results in a folder, finished or not. Tables are read when first used."""

    def __init__(self, folder: Folder, plan: Plan | None = None, owner: Any = None) -> None:
        self._folder, self._plan = folder, plan
        self._owner = owner  # keeps a temporary folder alive
        self._record = folder.read_record()
        self._chunks = [chunk for chunk in folder.chunks() if chunk.start < self.replicates]

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def config(self) -> dict[str, Any]:
        """The config with its defaults filled in."""
        return plain(self._record["config"])

    @property
    def versions(self) -> dict[str, str]:
        return dict(self._record["versions"])

    @property
    def replicates(self) -> int:
        """Replicates per scenario, once the study is complete."""
        return self._record["config"]["replicates"]

    @property
    def scenarios(self) -> pd.DataFrame:
        """The grid values of each scenario."""
        return settings_table(self._record["scenarios"]).rename_axis("scenario")

    @property
    def complete(self) -> bool:
        done = sum(min(chunk.stop, self.replicates) - chunk.start for chunk in self._chunks)
        return done == self.replicates * len(self._record["scenarios"])

    def _require_chunks(self) -> None:
        if not self._chunks:
            raise InputError(f"No replicate in {self.path} has finished yet. Run the study again to resume it.")

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The performance measures: a row per scenario, method and term."""
        self._require_chunks()

        def read(chunk: Any) -> tuple[Any, pa.Table]:
            return chunk, read_chunk(self._folder, chunk, self.replicates, measures.COLUMNS)

        parts = {}
        for scenario, group in groupby(
            run_in_order(read, self._chunks, min(2, worker_count())), lambda x: x[0].scenario
        ):
            tally = measures.Tally()
            for chunk, table in group:
                tally.add(table, min(chunk.stop, self.replicates) - chunk.start)
            parts[scenario] = tally.summary()
        return self._with_settings(parts)

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """Every estimate: a row per scenario, replicate, method and term."""
        self._require_chunks()
        return pa.concat_tables(read_chunk(self._folder, chunk, self.replicates) for chunk in self._chunks).to_pandas()

    @cached_property
    def timing(self) -> pd.DataFrame:
        """Each method's seconds per replicate in each scenario, on one core and without compiling."""
        self._require_chunks()
        methods, parts = [method["label"] for method in self._record["config"]["methods"]], {}
        for scenario, group in groupby(self._chunks, lambda chunk: chunk.scenario):
            seconds, sizes = zip(*((read_seconds(self._folder, c), c.stop - c.start) for c in group), strict=True)
            parts[scenario] = pd.DataFrame({"method": methods, "seconds": np.average(seconds, 0, sizes)})
        return self._with_settings(parts)

    def _with_settings(self, parts: dict[int, pd.DataFrame]) -> pd.DataFrame:
        table = pd.concat(parts).droplevel(1)
        return pd.concat([self.scenarios.loc[table.index].reset_index(drop=True), table.reset_index(drop=True)], axis=1)

    def _intervals(self, scenario: int, terms: list[str]) -> pd.DataFrame:
        """The scored intervals of `terms` in a scenario's first replicates."""
        columns = ["method", "term", "truth", "estimate", "conf_low", "conf_high", "status"]
        chunks = [chunk for chunk in self._chunks if chunk.scenario == scenario and chunk.start < ZIP_REPLICATES]
        if not chunks:
            return pd.DataFrame(columns=columns)
        tables = (read_chunk(self._folder, chunk, min(self.replicates, ZIP_REPLICATES), columns) for chunk in chunks)
        wanted = pc.field("term").isin(terms) & pc.field("status").isin(["ok", "boundary", "unreliable"])
        return pa.concat_tables(table.filter(wanted) for table in tables).to_pandas().dropna()

    @cached_property
    def view(self) -> StudyView:
        return StudyView(
            self._record, self.summary, lambda: self.timing, self.scenarios, self._intervals, self.complete
        )

    def _term(self, term: str | None) -> str:
        known = list(self.summary["term"].unique())
        term = next(t for t in [*self.view.featured, *known] if t in known) if term is None else term
        check_choice("term", term, known)
        return term

    def table(self, term: str | None = None) -> str:
        """Bias and coverage of one term across the grid, as text."""
        return self.view.text_table(self._term(term))

    def plot(self, term: str | None = None) -> Any:
        """A figure of one term's bias, RMSE and coverage across the grid."""
        from matplotlib import pyplot

        return study_plots.curves(pyplot.figure(), self.view, self._term(term), self.view.facets()[:6])

    def zip_plot(self, term: str | None = None) -> Any:
        """A figure of one term's intervals in each scenario, ranked by how nearly they miss the truth."""
        from matplotlib import pyplot

        term = self._term(term)
        shown = {index: self._intervals(index, [term]) for index in self.scenarios.index[:12]}
        return study_plots.zips(pyplot.figure(), self.view, term, shown)

    def _scenario_index(self, scenario: int | Mapping[str, Any] | None) -> int:
        stored = self._record["scenarios"]
        if scenario is None or isinstance(scenario, Mapping | pd.Series):
            wanted = {} if scenario is None else plain(dict(scenario))
            if isinstance(scenario, pd.Series):
                wanted = {key: value for key, value in wanted.items() if key in stored[0]}
            for key in wanted:
                check_choice("grid key", key, stored[0])
            shown = self.scenarios.to_dict("index")
            found = [i for i, s in enumerate(stored) if all(v in (s[k], shown[i][k]) for k, v in wanted.items())]
            if len(found) != 1:
                raise InputError(f"{len(found)} scenarios match {wanted}. Name one, such as {stored[0]}.")
            return found[0]
        return check_integer("scenario", scenario, 0, len(stored) - 1)

    def replay(
        self,
        replicate: int,
        scenario: int | Mapping[str, Any] | None = None,
        *,
        complete: bool = False,
        config: Config | None = None,
    ) -> pd.DataFrame:
        """The data set that the methods saw in one replicate; with `complete`, before values were removed.

        `scenario` is a number, a dict of grid values, or a row of `estimates`. A folder cannot hold functions or
        frames, so if the study had them and was opened with `open_study`, pass its `config` again.
        """
        index = self._scenario_index(scenario)
        check_integer("replicate", replicate, 0, self.replicates - 1)
        plan = self._plan if config is None else Plan(config, self.replicates)
        if plan is None:
            stored = self.config
            if stored["data"].get("model") == "function" or stored["data"].get("path", "") is None:
                raise InputError(
                    "These data came from a Python function or frame. Pass the study's `config` to replay."
                )
            plan = Plan(stored | {"methods": ["full_data"], "report": {}})
        if plan is not self._plan:
            identity, stored = plan.identity(), self._record["identity"]
            for name in ("seed", "grid", "data", "missingness", "data function", "version of jaxmiss or JAX"):
                if identity[name] != stored[name]:
                    raise InputError(f"The {name} changed since the study ran, so a replay could give other data.")
        chosen = plan.scenarios[index]
        samples = chosen.samples(replicate // chosen.span * chosen.span)
        values = np.asarray(samples.complete if complete else samples.observed)[replicate % chosen.span]
        return pd.DataFrame(values, columns=chosen.source.columns, copy=True)

    def __repr__(self) -> str:
        return self.table() if self._chunks else f"An unfinished study in {self.path}"


def open_study(path: str | Path) -> StudyResult:
    """Open a result folder, whichever version of jaxmiss wrote it."""
    return StudyResult(Folder(path))
