"""``jaxmiss impute``."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxmiss
from jaxmiss.cli.common import Device, Seed, lists, pairs, several, with_flags
from jaxmiss.cli.output import Force, Formats, Output, check_writable
from jaxmiss.cli.source import Source
from jaxmiss.errors import InputError, listing
from jaxmiss.report.files import atomic

if TYPE_CHECKING:
    import pandas as pd

    from jaxmiss.models.pooling.imputations import Imputations

ENDINGS = (".csv", ".tsv", ".parquet")
LONG_WRITE = 2_000_000  # cells

Exclude = Annotated[list[str] | None, several("--exclude", "COLUMN", "Neither impute this column nor predict from it.")]


def included(frame: "pd.DataFrame", exclude: list[str] | None) -> list[Any] | None:
    """The `columns` of ``jm.mice`` that leave out `exclude`, and the columns that it would pass through."""
    from jaxmiss.models.chained.variables import choose
    from jaxmiss.tables.column_types import column_type
    from jaxmiss.tables.frames import select

    if not exclude:
        return None
    rest = frame.drop(columns=select(frame.columns, exclude))
    return list(choose(rest, {name: column_type(rest[name]) for name in rest}, set())[0])


def _bounds(name: str, text: str) -> tuple[float | None, float | None]:
    try:
        low, high = (float(end) if end.strip() else None for end in text.split(":"))
    except ValueError:
        raise InputError(f"--bounds takes COLUMN=LOW:HIGH, and either end may be empty; got {name}={text}.") from None
    return low, high


def _delta(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _write_long(imputations: "Imputations", out: Path) -> list[str]:
    """Write one imputation at a time. Returns notes on what a text file needed."""
    from jaxmiss.report import spreadsheet
    from jaxmiss.report.progress import progress_bar
    from jaxmiss.tables import levels

    count, data = len(imputations) + 1, imputations._incomplete
    with atomic(out) as file, progress_bar("Writing", count, 0, count * data.size > LONG_WRITE) as advance:
        parts = (part for part in imputations._long_parts() if advance(1) is None)
        if out.suffix.lower() == ".parquet":
            spreadsheet.write_parquet(parts, file)
            return []
        spreadsheet.write_csv(parts, file, "\t" if out.suffix.lower() == ".tsv" else ",")
        notes, beside = [], levels.companion(out)
        if content := levels.encoded(data, spreadsheet.inert):
            with atomic(beside) as other:
                other.write(content)
            notes.append(f"{beside.name} holds the columns' levels, in order. Keep it beside {out.name}.")
        else:
            beside.unlink(missing_ok=True)
    if names := spreadsheet.marked_columns(data):
        notes.append(f"In {listing(names)}, text that a spreadsheet would run got a leading apostrophe.")
    return notes


def impute(
    source: Source,
    out: Annotated[Path, typer.Option(help="The .csv, .tsv or .parquet file to write.")],
    m: Annotated[int, typer.Option("--imputations", "-m", help="How many completed copies.")] = 20,
    iterations: Annotated[int | None, typer.Option(help="Sweeps per chain. Default: 10, and more if needed.")] = None,
    seed: Seed = 0,
    analysis: Annotated[str | None, typer.Option(metavar="FORMULA", help="A regression to be compatible with.")] = None,
    cluster: Annotated[list[str] | None, several("--cluster", "COLUMN", "The column that groups the rows.")] = None,
    exclude: Exclude = None,
    method: Annotated[
        list[str] | None,
        several("--method", "COLUMN=METHOD", "pmm, normal, two_level, logistic, multinomial or ordinal."),
    ] = None,
    predictors: Annotated[list[str] | None, several("--predictors", "COLUMN=A,B", "In place of all columns.")] = None,
    bounds: Annotated[list[str] | None, several("--bounds", "COLUMN=LOW:HIGH", "Either end may be empty.")] = None,
    derive: Annotated[list[str] | None, several("--derive", "COLUMN=EXPRESSION", "Compute it from others.")] = None,
    delta: Annotated[list[str] | None, several("--delta", "COLUMN=SHIFT", "Shift its imputed values.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write the diagnostics here; as .html they have plots.")] = None,
    form: Formats = None,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Impute a file's gaps by chained equations.

    The data and the completed copies are written as one long table. Its column .imp is 0 for the data and counts the
    copies, and .id counts the rows. `jaxmiss fit` pools over such a file, and R reads it with
    mice::as.mids(read.csv(FILE, stringsAsFactors = TRUE)).

    \b
    Examples:
      jaxmiss impute cohort.csv --out imputed.csv --report checks.html
      jaxmiss impute cohort.dta --out imputed.parquet -m 50 \\
          --ordered pain=none,mild,severe --derive 'bmi=weight/height**2'
    """
    from jaxmiss.models.pooling.imputations import refuse_long
    from jaxmiss.tables.levels import companion

    jaxmiss.use_device(device)
    for path in (out, companion(out)):
        check_writable(path, force, source.paths)
    output = Output(report, form, force, source.paths)
    if out.suffix.lower() not in ENDINGS or (report and report.resolve() == out.resolve()):
        raise InputError(f"--out must end in one of {listing(ENDINGS)}, and differ from --report.")
    options: dict[str, Any] = {
        "methods": pairs("--method", method),
        "predictors": lists("--predictors", predictors),
        "bounds": {name: _bounds(name, ends) for name, ends in pairs("--bounds", bounds).items()},
        "derived": pairs("--derive", derive),
        "delta": {name: _delta(shift) for name, shift in pairs("--delta", delta).items()},
    }
    named = {name for option in (*options.values(), *options["predictors"].values()) for name in option}
    if both := [name for name in exclude or () if name in named]:
        raise InputError(f"--exclude leaves out {listing(both)}, which another option brings in. Drop one.")
    frame = source.read()
    refuse_long(frame)
    options |= {"columns": included(frame, exclude), "cluster": cluster or None, "analysis": analysis}
    imputations = jaxmiss.mice(frame, m, iterations, seed=seed, progress=True, **options)
    notes = [*frame.attrs["notes"], *imputations.notes, *_write_long(imputations, out)]
    document = replace(imputations._document(), notes=notes)
    typer.echo(f"Wrote {out}", err=True)
    if report is not None:
        typer.echo(with_flags(document.text()))
    output.write(document)
