"""What the commands share: errors, the options for reading a file, and writing a result."""

import enum
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxmiss.errors import FitWarning, InputError

if TYPE_CHECKING:
    import pandas as pd

    from jaxmiss.report.document import Document


class Format(enum.StrEnum):
    text = "text"
    csv = "csv"
    json = "json"
    html = "html"


def several(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{text} May be repeated.")


File = Annotated[Path, typer.Argument(help="CSV, TSV, Parquet, Excel, SAS, SPSS or Stata.")]
Missing = Annotated[list[str] | None, several("--missing", "MARK", "A further mark for a gap, as in --missing=-99.")]
MissingIn = Annotated[list[str] | None, several("--missing-in", "COLUMN=A,B", "Marks for a gap in this column alone.")]
Text = Annotated[list[str] | None, several("--text", "COLUMN", "Keep this column as text.")]
Category = Annotated[list[str] | None, several("--category", "COLUMN", "This column's numbers are categories.")]
Ordered = Annotated[list[str] | None, several("--ordered", "COLUMN=A,B,C", "This column's levels, from low to high.")]
Separator = Annotated[str | None, typer.Option(help="Between fields, if it is not recognised; 'tab' for a tab.")]
Decimal = Annotated[str | None, typer.Option(help="The decimal mark, if it is ambiguous.")]
Encoding = Annotated[str | None, typer.Option(help="Such as cp1252 or cp932. Default: UTF-8.")]
Skip = Annotated[int | None, typer.Option(help="Lines above the header, if they are not recognised.")]
Sheet = Annotated[str | None, typer.Option(help="A workbook's sheet. Default: the largest.")]
Catalog = Annotated[Path | None, typer.Option(help="A SAS file of value labels.")]
Out = Annotated[Path | None, typer.Option(help="Write here instead of printing. Its ending sets the format.")]
Formats = Annotated[Format | None, typer.Option("--format", help="Default: text. CSV holds the main table alone.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an output file that exists. Never the input.")]
Device = Annotated[str, typer.Option(help="cpu, gpu, or auto for the best at hand.")]
Seed = Annotated[int, typer.Option(help="Of the random draws.")]


@contextmanager
def plain_errors(interrupted: str = "Interrupted.") -> Iterator[None]:
    """Turn bad input, system errors and Ctrl-C into a message and an exit status, and warnings into one line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", FitWarning)
            warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
            yield
    except BrokenPipeError:
        raise  # typer ends quietly
    except (InputError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        typer.echo(interrupted, err=True)
        raise typer.Exit(130) from None


def working(label: str) -> Any:
    """A spinner in a terminal, for work whose length is not known."""
    if not sys.stderr.isatty():
        return nullcontext()
    from rich.console import Console

    return Console(stderr=True).status(label)


def pairs(flag: str, items: list[str] | None) -> dict[str, str]:
    """Options of the form NAME=VALUE."""
    result = {}
    for item in items or ():
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (name and equals) or name in result:
            raise InputError(f"{flag} takes NAME=VALUE, once for each name; got {item!r}.")
        result[name] = value
    return result


def split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def read(given: Mapping[str, Any]) -> "pd.DataFrame":
    """The table that a command's parameters describe."""
    from jaxmiss.tables.read import read_table

    names = "text", "categories", "separator", "decimal", "encoding", "skip", "sheet", "catalog"
    options = {name: given[name] for name in names if given[name] is not None}
    if options.get("separator") in ("tab", r"\t"):
        options["separator"] = "\t"
    ordered = {name: split(levels) for name, levels in pairs("--ordered", given["ordered"]).items()}
    own = {name: split(marks) for name, marks in pairs("--missing-in", given["missing_in"]).items()}
    with working("Reading"):
        return read_table(given["file"], ordered=ordered, missing={None: given["missing"]} | own, **options)


def check_output(path: Path | None, given: Mapping[str, Any]) -> None:
    """Before any work is done, refuse a path whose writing would fail or would lose something."""
    if path is None:
        return
    inputs = [Path(given[name]) for name in ("file", "catalog") if given[name] is not None]
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is the input, which is never overwritten. Choose another name.")
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"Cannot write {path}: name a file in a folder that exists.")
    if path.exists() and not given["force"]:
        raise InputError(f"{path} exists. Choose another name, or add --force.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is whole."""
    with tempfile.TemporaryDirectory(prefix=".jaxmiss-", dir=path.parent) as folder:
        yield Path(folder) / path.name
        (Path(folder) / path.name).replace(path)


def chosen_format(asked: Format | None, out: Path | None) -> Format:
    ending = {"txt": "text", "htm": "html", "": "text"}.get(suffix := (out.suffix[1:].lower() if out else ""), suffix)
    if asked is None and ending not in Format.__members__:
        raise InputError(f"Cannot tell the format of {out}. End it in .txt, .csv, .json or .html, or give --format.")
    return asked or Format[ending]


def write(document: "Document", form: Format, out: Path | None) -> None:
    content = getattr(document, form.value)().rstrip("\n") + "\n"
    if form is Format.csv:
        typer.echo("".join(f"Note: {note}\n" for note in document.notes), err=True, nl=False)
    if out is None:
        typer.echo(content if form is Format.text else content.encode(), nl=False)
        return
    with replacing(out) as path:
        path.write_text(content, "utf-8")
    typer.echo(f"Wrote {out}", err=True)
