"""The sections of a study file, and errors that name the key at fault."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from jaxmiss.errors import InputError, suggestion

MAX_REPLICATES = 100_000_000
MAX_ROWS = 100_000_000
MAX_COLUMNS = 100

Number = Annotated[float, Field(ge=-1e30, le=1e30)]
Positive = Annotated[float, Field(gt=1e-30, le=1e30)]
Rows = Annotated[int, Field(ge=2, le=MAX_ROWS)]
Names = Annotated[list[str], Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Analysis(Section):
    family: Literal["normal", "logistic"] | None = None
    response: str | None = None
    predictors: list[str] | None = None
    level: Annotated[float, Field(ge=0.5, le=0.9999)] = 0.95


class Report(Section):
    terms: Annotated[Names, Field(max_length=30)] | None = None


class Missing(Section):
    mechanism: str = "mcar"
    rate: float | list[float]
    columns: Names | None = None
    drivers: Names | dict[str, float] | None = None
    strength: float = 1.0
    monotone: bool | None = None


class Data(Section):
    model: str
    truth: dict[str, Number] = {}


class TableData(Data):
    path: str | None = None
    frame: Any = None
    n: Rows | None = None
    columns: Names | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    skip: int | None = None
    text: list[str] = []


class FunctionData(Section):
    model_config = ConfigDict(extra="allow")

    model: Callable[..., Any]
    n: Rows
    truth: Any
    columns: Names | None = None


class StudyFile(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    replicates: Annotated[int, Field(ge=1, le=MAX_REPLICATES)]
    chunk_size: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    methods: Annotated[list[Any], Field(min_length=1, max_length=100)]
    data: dict[str, Any]
    missing: dict[str, Any] = {}
    analysis: dict[str, Any] = {}
    report: dict[str, Any] = {}
    grid: dict[str, Any] = {}


Parsed = TypeVar("Parsed", bound=BaseModel)


def parse(section: type[Parsed], values: Mapping[str, Any], prefix: str) -> Parsed:
    """Validate `values`, whose keys are known to the user as ``prefix + key``."""
    try:
        return section.model_validate(values)
    except ValidationError as failure:
        errors = failure.errors()
    # A misspelt key also shows as a missing one, and is the better clue.
    error = next((e for e in errors if e["type"] == "extra_forbidden"), errors[0])
    key = str(error["loc"][0])
    if error["type"] == "extra_forbidden":
        raise InputError(f"Unknown key {prefix + key!r}. {suggestion(key, section.model_fields)}")
    if error["type"] == "missing" and len(error["loc"]) == 1:
        raise InputError(f"The key {prefix + key!r} is required.")
    reasons = dict.fromkeys(e["msg"].removeprefix("Input ") for e in errors if e["loc"][0] == error["loc"][0])
    shown = repr(values.get(key))
    shown = shown if len(shown) < 80 else shown[:77] + "..."
    raise InputError(f"{prefix + key} = {shown} is not allowed: it {' or '.join(reasons).lower()}.")
