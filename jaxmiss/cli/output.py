"""Where a command's result goes, and in which format."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxmiss.cli.common import with_flags
from jaxmiss.errors import InputError
from jaxmiss.report.files import Format, atomic

if TYPE_CHECKING:
    from jaxmiss.report.document import Document

Out = Annotated[Path | None, typer.Option(help="Write here instead of printing. Its ending sets the format.")]
Formats = Annotated[Format | None, typer.Option("--format", help="Default: text. CSV holds the main table alone.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an output file that exists. Never the input.")]


def check_writable(path: Path, force: bool, inputs: Iterable[Path | None]) -> None:
    """Before any work is done, refuse a path whose writing would fail or would lose something."""
    if path.exists() and any(source and source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is the input, which is never overwritten. Choose another name.")
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"Cannot write {path}: name a file in a folder that exists.")
    if path.exists() and not force:
        raise InputError(f"{path} exists. Choose another name, or add --force.")


class Output:
    """A file that has passed `check_writable`, or without a `path` the standard output."""

    def __init__(self, path: Path | None, form: Format | None, force: bool, inputs: Iterable[Path | None]) -> None:
        if path is not None:
            check_writable(path, force, inputs)
        elif form is Format.xlsx:
            raise InputError("A workbook cannot be printed. Name a file to write it to.")
        self.path, self.form = path, form or (Format.of(path) if path else Format.text)

    def write(self, document: "Document") -> None:
        document = replace(document, notes=list(map(with_flags, document.notes)))
        if self.form is Format.csv:
            typer.echo("".join(f"Note: {note}\n" for note in document.notes), err=True, nl=False)
        self.write_bytes(document.encoded(self.form))

    def write_bytes(self, content: bytes) -> None:
        if self.path is None:
            typer.echo(content.decode() if self.form is Format.text else content, nl=False)
            return
        with atomic(self.path) as file:
            file.write(content)
        typer.echo(f"Wrote {self.path}", err=True)
