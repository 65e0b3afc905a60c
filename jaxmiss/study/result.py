"""A study's results, read from its folder."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxmiss.batch.devices import worker_count
from jaxmiss.batch.runner import run_in_order
from jaxmiss.errors import InputError, check_choice, check_integer, counted
from jaxmiss.report import study_page, study_plots
from jaxmiss.report.document import Document
from jaxmiss.report.figures import with_fallback_fonts
from jaxmiss.report.study_view import StudyView
from jaxmiss.study import measures
from jaxmiss.study.config import Config, plain
from jaxmiss.study.estimates import read_chunk, read_seconds, settings_table
from jaxmiss.study.folder import Folder

if TYPE_CHECKING:
    from jaxmiss.study.plan import Plan

ZIP_REPLICATES = 2000
MOST_FACETS, MOST_ZIPS = 6, 12  # in one figure
SCORED = ["ok", "boundary", "unreliable"]


class StudyResult:
    """The results in a folder, finished or not. Tables are read when first used."""

    def __init__(self, folder: Folder, plan: "Plan | None" = None, owner: Any = None) -> None:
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
    def failures(self) -> pd.DataFrame:
        """A row per scenario, replicate and method that failed, with its status. `replay` gives its data."""
        self._require_chunks()
        columns, parts = ["replicate", "method", "status"], {}
        for scenario, group in groupby(self._chunks, lambda chunk: chunk.scenario):
            tables = (read_chunk(self._folder, chunk, self.replicates, columns) for chunk in group)
            failed = pa.concat_tables(table.filter(~pc.field("status").isin(SCORED)) for table in tables).to_pandas()
            parts[scenario] = failed.astype({"method": str, "status": str}).drop_duplicates().assign(scenario=scenario)
        return self._with_settings(parts)[[*self.scenarios.columns, "scenario", *columns]]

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
        wanted = pc.field("term").isin(terms) & pc.field("status").isin(SCORED)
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

    def plot(self, term: str | None = None, where: Mapping[str, Any] | None = None) -> Any:
        """A figure of one term's bias, RMSE and coverage across the grid, or where it has the values in `where`."""
        from matplotlib import pyplot

        term, view = self._term(term), self.view
        if where:
            shown = self.scenarios.loc[self._matching(where)]
            kept = self.summary.merge(shown, on=list(shown.columns))
            view = replace(view, scenarios=shown, summary=kept)
        facets = view.facets()
        figure = study_plots.curves(pyplot.figure(), view, term, facets[:MOST_FACETS])
        return self._finished(figure, len(facets), MOST_FACETS)

    def zip_plot(self, term: str | None = None, where: Mapping[str, Any] | None = None) -> Any:
        """A figure of one term's intervals in each scenario, ranked by how nearly they miss the truth."""
        from matplotlib import pyplot

        term, chosen = self._term(term), self._matching(where or {})
        shown = {index: self._intervals(index, [term]) for index in chosen[:MOST_ZIPS]}
        return self._finished(study_plots.zips(pyplot.figure(), self.view, term, shown), len(chosen), MOST_ZIPS)

    @staticmethod
    def _finished(figure: Any, count: int, most: int) -> Any:
        if count > most:
            figure.text(0.995, 0.995, f"First {most} of {count}; choose with where=", ha="right", va="top", fontsize=8)
        return with_fallback_fonts(figure)

    def _matching(self, where: Mapping[str, Any]) -> list[int]:
        """The scenarios with these grid values."""
        stored, shown = self._record["scenarios"], self.scenarios.to_dict("index")
        if not isinstance(where, Mapping):
            raise InputError(f"Choose scenarios by a dict of grid values, such as {stored[0]}, not {where!r}.")
        wanted = plain(where)
        for key in wanted:
            check_choice("grid key", key, stored[0])
        found = [i for i, s in enumerate(stored) if all(v in (s[k], shown[i][k]) for k, v in wanted.items())]
        if not found:
            raise InputError(f"0 scenarios match {wanted}. The grid is {self.config['grid']}.")
        return found

    def _scenario_index(self, scenario: int | Mapping[str, Any] | None) -> int:
        stored = self._record["scenarios"]
        if isinstance(scenario, pd.Series):
            scenario = {key: value for key, value in scenario.items() if key in stored[0]}
        if scenario is not None and not isinstance(scenario, Mapping):
            return check_integer("scenario", scenario, 0, len(stored) - 1)
        if len(found := self._matching(scenario or {})) > 1:
            raise InputError(f"{len(found)} scenarios match. Name one, such as {stored[0]}.")
        return found[0]

    def replay(
        self,
        replicate: int,
        scenario: int | Mapping[str, Any] | None = None,
        *,
        complete: bool = False,
        config: Config | None = None,
    ) -> pd.DataFrame:
        """The data set that the methods saw in one replicate; with `complete`, before values were removed.

        `scenario` is a number, a dict of grid values, or a row of `failures` or `estimates`. A folder cannot hold
        functions or frames, so if the study had them and was opened with `open_study`, pass its `config` again.
        """
        from jaxmiss.study.plan import Plan  # imports every model, which reading results does not need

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

    def to_html(self) -> str:
        """The report, as in the folder's report.html."""
        return study_page.render(self.view)

    def _document(self) -> Document:
        tables = {"Summary": self.summary, "Failures": self.view.failures(), "Timing": self.timing}
        size = f"{counted(len(self.scenarios), 'scenario')} of {counted(self.replicates, 'replicate')}"
        return Document(
            ["Monte Carlo study", size], tables, self.view.caveats, {"complete": self.complete}, (), self.to_html
        )

    def __repr__(self) -> str:
        return self.table() if self._chunks else f"An unfinished study in {self.path}"


def open_study(path: str | Path) -> StudyResult:
    """Open a result folder, whichever version of jaxmiss wrote it."""
    return StudyResult(Folder(path))
