"""``jaxmiss fit``."""

import inspect
import tomllib
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxmiss
from jaxmiss.cli.common import Device, Seed, pairs, several, working
from jaxmiss.cli.impute import Exclude, included
from jaxmiss.cli.output import Force, Formats, Out, Output
from jaxmiss.cli.source import Source
from jaxmiss.errors import InputError, check_choice

if TYPE_CHECKING:
    import pandas as pd

MODELS = ("linear", "logistic", "lmm", "glmm", "bayes")
SHOWN_COLUMNS = 8
NO_VALID_FIT = 3  # the exit status


def _value(text: str) -> Any:
    """A number, true, false or a list as TOML reads it, and anything else as text."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text
    return value if isinstance(value, int | float | str | list) else text


def _options(model: Callable[..., Any], settings: dict[str, str], seed: int) -> dict[str, Any]:
    known = list(inspect.signature(model).parameters)[2:]
    for name in settings:
        check_choice(f"option of {model.__name__}:", name, known)
    return ({"seed": seed} if "seed" in known else {}) | {name: _value(text) for name, text in settings.items()}


def _level(frame: "pd.DataFrame", column: str, text: str) -> Any:
    """A level as its column holds it, which may be text that reads as a number."""
    levels = frame[column].dropna().unique().tolist() if column in frame else []
    return next((level for level in levels if str(level) == text), _value(text))


def _identified(outliers: "pd.DataFrame", frame: "pd.DataFrame") -> "pd.DataFrame":
    """With the first columns of their rows, by which to find them in the file."""
    if not frame.index.is_unique:
        return outliers
    rows = outliers.join(frame.iloc[:, :SHOWN_COLUMNS], rsuffix="_in_file")
    return rows.fillna(dict.fromkeys(rows.select_dtypes("string"), ""))


def fit(
    model: Annotated[str, typer.Argument(help=f"One of {', '.join(MODELS)}.")],
    formula: Annotated[str, typer.Argument(help="Such as 'y ~ x + z', in quotes.")],
    source: Source,
    m: Annotated[int | None, typer.Option("--imputations", "-m", help="Impute this many times, and pool.")] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Complete cases, imputation and likelihood side by side.")
    ] = False,
    exclude: Exclude = None,
    event: Annotated[str | None, typer.Option(help="The response's value whose odds are modelled.")] = None,
    settings: Annotated[
        list[str] | None, several("--set", "OPTION=VALUE", "An option of the model's Python function.")
    ] = None,
    means: Annotated[
        str | None,
        typer.Option("--ls-means", metavar="COLUMN", help="Add this factor's LS-means and their differences."),
    ] = None,
    by: Annotated[list[str] | None, several("--by", "COLUMN", "Give those at each of its values.")] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="Of the differences. Default: the first.")
    ] = None,
    seed: Seed = 0,
    out: Out = None,
    form: Formats = None,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Fit a model to a file with gaps, or to its imputations.

    By default the likelihood uses the incomplete rows. A long file from `jaxmiss impute` is pooled. With -m the file
    is first imputed from all its columns, in a way that suits the formula. The exit status is 3 if the fit
    did not converge or is not identified.

    \b
    Examples:
      jaxmiss fit logistic 'died ~ age + bmi + smoker' cohort.csv --compare
      jaxmiss fit linear 'sbp ~ age * sex' imputed.csv --format json
      jaxmiss fit lmm 'y ~ visit * arm + us(visit | id)' trial.xpt \\
          --set df=kenward_roger --ls-means arm --by visit --out fit.xlsx
    """
    check_choice("model", model, MODELS)
    if (means is None and (by or reference)) or (means is not None and (compare or model == "bayes")):
        raise InputError("--by and --reference go with --ls-means, which is not for bayes or --compare.")
    from jaxmiss.models.export import document_of
    from jaxmiss.report.spreadsheet import unmarked

    function, chosen = getattr(jaxmiss, model), pairs("--set", settings)
    options = _options(function, chosen | ({} if event is None else {"event": event}), seed)
    jaxmiss.use_device(device)
    output, frame = Output(out, form, force, source.paths), source.read()
    imputations: jaxmiss.Imputations | None = None
    if ".imp" in frame and source.file.suffix.lower() != ".parquet":
        frame = unmarked(frame)
    if event is not None:
        options["event"] = _level(frame, formula.partition("~")[0].strip(" `"), event)
    if ".imp" in frame:
        if m is not None or exclude:
            raise InputError(f"{source.file} already holds imputations, so -m and --exclude do not apply.")
        imputations = jaxmiss.from_long(frame)
    elif m is not None or compare:
        from jaxmiss.models.chained.suited import mice_for

        count, columns = 20 if m is None else m, included(frame, exclude)
        imputations = mice_for(function, formula, frame, count, seed=seed, columns=columns, progress=True)
    elif exclude:
        raise InputError("--exclude applies to imputation. Add -m or --compare.")
    with working("Fitting"):
        if imputations is None:
            result = function(formula, frame, **options)
        else:
            result = (imputations.compare if compare else imputations.fit)(function, formula, **options)
    document = document_of(result, output.form)
    tables, notes = document.tables, [*document.notes, *frame.attrs["notes"]]
    tables = {title: _identified(t, frame) if "outlier_probability" in t else t for title, t in tables.items()}
    if means is not None:
        level = None if reference is None else _level(frame, means, reference)
        added = {
            "Differences of LS-means": result.ls_differences(means, by, reference=level),
            "LS-means": result.ls_means([means, *(by or ())]),
        }
        tables = {title: document_of(part, output.form).tables["Estimates"] for title, part in added.items()} | tables
        notes = list(dict.fromkeys([*(note for part in added.values() for note in part.notes), *notes]))
        document = replace(document, figures=[added["LS-means"].plot, *document.figures])
    output.write(replace(document, tables=tables, notes=notes))
    if result.status in ("not_converged", "not_identified"):
        raise typer.Exit(NO_VALID_FIT)
