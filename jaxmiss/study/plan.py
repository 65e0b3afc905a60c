"""A whole study, checked: its scenarios, and the record that tells it from any other."""

import hashlib
import json
import platform
from importlib.metadata import version
from typing import Any

import jax

from jaxmiss.batch.devices import available_memory, on_cpu
from jaxmiss.errors import InputError, check_choice
from jaxmiss.study import config, schema
from jaxmiss.study.data_models import Sources, Tables
from jaxmiss.study.estimators import estimators
from jaxmiss.study.scenario import Scenario
from jaxmiss.study.schema import parse

RESULTS_DEPEND_ON = ("jaxmiss", "jax", "jaxlib")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in (*RESULTS_DEPEND_ON, "numpy", "scipy", "pyarrow")}
    return packages | {"python": platform.python_version()}


class Plan:
    """Everything in a config is checked here, before anything compiles. `tables` are those another plan has read."""

    def __init__(self, given: config.Config, replicates: int | None = None, tables: Tables | None = None) -> None:
        self.study, folder = config.load(given, replicates)
        self.analysis = parse(schema.Analysis, self.study.analysis, "analysis.")
        report = parse(schema.Report, self.study.report, "report.")
        self.estimators, sources = estimators(self.study.methods), Sources(folder, tables or {})
        self.tables = sources.tables
        self.scenarios = []
        for settings, sections in config.scenarios(self.study):
            source = sources.build(sections["data"])
            without_gaps = {} if source.targets is None else {"rate": 0.0}
            missing = parse(schema.Missing, sections["missing"] or without_gaps, "missing.")
            self.scenarios.append(Scenario(self.study, settings, source, missing, self.analysis, self.estimators))
        scored = dict.fromkeys(term for s in self.scenarios for method in s.methods for term in method.terms)
        for term in report.terms or []:
            check_choice("term in report.terms", term, scored)
        self.featured = report.terms or self.scenarios[0].featured_terms()

    def workers(self, most: int, block_bytes: int) -> int:
        """How many blocks of that size to run at once. Refuses a study of which a CPU cannot hold even one."""
        free = available_memory()
        if block_bytes > 0.9 * free and on_cpu():
            raise InputError(
                f"This study needs about {block_bytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. "
                "Lower data.n, the number of columns, or m."
            )
        return max(1, min(most, int(0.7 * free) // block_bytes))

    def identity(self) -> dict[str, str]:
        """A hash of each thing that results depend on, under the name by which a refusal calls it."""
        scenarios, installed = self.scenarios, versions()
        parts = {
            "seed": self.study.seed,
            "grid": [list(scenario.settings.items()) for scenario in scenarios],
            "data": [[s.source.values, s.source.columns, s.source.truth] for s in scenarios],
            "missingness": [scenario.values["missing"] for scenario in scenarios],
            "methods": [[estimator.label, estimator.values] for estimator in self.estimators],
            "analysis": [[s.names, s.design.estimands.response, self.analysis.level] for s in scenarios],
            "data function": [scenario.source.fingerprint for scenario in scenarios],
            "method functions": [[[m.fingerprint, m.terms] for m in s.methods if m.fingerprint] for s in scenarios],
            "version of jaxmiss or JAX": [installed[name] for name in RESULTS_DEPEND_ON],
        }
        return {name: _digest(value) for name, value in parts.items()}

    def record(self) -> dict[str, Any]:
        """The contents of a result folder's study.json, but for the format version and the progress."""
        first = self.scenarios[0]
        sections = {"data": first.source.resolved, "missing": first.missing.model_dump()}
        # What differs between scenarios is not part of the common config.
        for scenario in self.scenarios:
            own = {"data": scenario.source.resolved, "missing": scenario.missing.model_dump()}
            sections = {
                name: {key: value for key, value in section.items() if own[name].get(key) == value}
                for name, section in sections.items()
            }
        resolved = {
            "seed": self.study.seed,
            "replicates": self.study.replicates,
            "methods": [estimator.values | {"label": estimator.label} for estimator in self.estimators],
            **sections,
            "analysis": self.analysis.model_dump(),
            "report": {"terms": self.featured},
            "grid": self.study.grid,
        }
        return {
            "config": resolved,
            "versions": versions(),
            "device": jax.devices()[0].device_kind,
            "identity": self.identity(),
            "scenarios": [scenario.settings for scenario in self.scenarios],
            "designs": [s.description for s in self.scenarios],
        }
