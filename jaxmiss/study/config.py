"""Reading a study's config, and expanding its grid into scenarios."""

import itertools
import json
import math
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmiss.errors import InputError, suggestion
from jaxmiss.study.schema import StudyFile, parse

MAX_BYTES = 1_000_000
MAX_DEPTH = 8
MAX_SCENARIOS = 10_000
GRID_SECTIONS = ("data", "missing")

Config = str | Path | Mapping[str, Any]


def plain(value: Any, depth: int = 0) -> Any:
    """A copy of `value` with arrays, tuples, ranges and paths as the lists, numbers and text that TOML gives."""
    if depth > MAX_DEPTH:
        raise InputError(f"The config is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, Mapping):
        own = callable(value.get("model", value.get("function")))  # a user's function gets its settings as given
        kept = {key for key in value if key == "frame" or (own and key not in ("n", "columns", "truth"))}
        return {str(key): item if key in kept else plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, Path):
        return str(value)
    return np.asarray(value).tolist() if hasattr(value, "tolist") else value


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"The config {path} is larger than the limit of {MAX_BYTES:,} bytes.")
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"The config {path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"The config is nested more than {MAX_DEPTH} deep.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"The config {path} is not valid TOML: {error}.") from None


def _flat_grid(grid: dict[str, Any]) -> dict[str, list[Any]]:
    """The grid by dotted key. TOML turns an unquoted ``missing.rate`` into nested tables."""
    flat: dict[str, Any] = {}
    for key, values in grid.items():
        flat |= {f"{key}.{name}": item for name, item in values.items()} if isinstance(values, dict) else {key: values}
    for key, values in flat.items():
        section, _, name = key.partition(".")
        if section not in GRID_SECTIONS or not name:
            hint = suggestion(
                key, ["missing.rate", "missing.mechanism", "missing.strength", "data.n", "data.correlation"]
            )
            raise InputError(f"The grid key {key!r} must start with 'data.' or 'missing.'. {hint}")
        if not isinstance(values, list) or not values:
            raise InputError(f"The grid key {key!r} needs a list of values, not {values!r}.")
        try:
            json.dumps(values)
        except TypeError:
            raise InputError(f"The grid key {key!r} may only list numbers, text and lists of them.") from None
    count = math.prod(map(len, flat.values()))
    if count > MAX_SCENARIOS:
        raise InputError(f"The grid has {count:,} scenarios; the limit is {MAX_SCENARIOS:,}.")
    for key, values in flat.items():
        if any(value in values[:index] for index, value in enumerate(values)):
            raise InputError(f"The grid key {key!r} lists a value twice.")
    return flat


def load(config: Config, replicates: int | None = None) -> tuple[StudyFile, Path]:
    """The checked top level of a config, and the folder that its paths are relative to."""
    if not isinstance(config, str | Path | Mapping):
        raise InputError(f"The config must be a TOML file's path or a dict, not {type(config).__name__}.")
    values = plain(config if isinstance(config, Mapping) else _read(Path(config)))
    if replicates is not None:
        values["replicates"] = plain(replicates)
    study = parse(StudyFile, values, "")
    folder = Path() if isinstance(config, Mapping) else Path(config).parent
    return study.model_copy(update={"grid": _flat_grid(study.grid)}), folder


def scenarios(study: StudyFile) -> Iterator[tuple[dict[str, Any], dict[str, dict[str, Any]]]]:
    """Each combination of grid values, with the data and missing sections that result."""
    for values in itertools.product(*study.grid.values()):
        settings = dict(zip(study.grid, values, strict=True))
        sections = {"data": dict(study.data), "missing": dict(study.missing)}
        for key, value in settings.items():
            section, _, name = key.partition(".")
            sections[section][name] = value
        yield settings, sections
