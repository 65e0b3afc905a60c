"""The file that a command reads, with the options of ``jm.read_table``."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxmiss.cli.common import lists, several, working

if TYPE_CHECKING:
    import pandas as pd

Many = list[str] | None


@dataclass(frozen=True)
class Source:
    file: Annotated[Path, typer.Argument(help="CSV, TSV, Parquet, Excel, SAS, SPSS or Stata.")]
    missing: Annotated[Many, several("--missing", "MARK", "A further mark for a gap, as in --missing=-99.")] = None
    missing_in: Annotated[Many, several("--missing-in", "COLUMN=A,B", "Marks for a gap in this column alone.")] = None
    text: Annotated[Many, several("--text", "COLUMN", "Keep this column as text.")] = None
    categories: Annotated[Many, several("--category", "COLUMN", "This column's numbers are categories.")] = None
    ordered: Annotated[Many, several("--ordered", "COLUMN=A,B,C", "This column's levels, from low to high.")] = None
    separator: Annotated[str | None, typer.Option(help="Between fields, if not recognised; 'tab' for a tab.")] = None
    decimal: Annotated[str | None, typer.Option(help="The decimal mark, if it is ambiguous.")] = None
    encoding: Annotated[str | None, typer.Option(help="Such as cp1252 or cp932. Default: UTF-8.")] = None
    skip: Annotated[int | None, typer.Option(help="Lines above the header, if they are not recognised.")] = None
    sheet: Annotated[str | None, typer.Option(help="A workbook's sheet. Default: the largest.")] = None
    catalog: Annotated[Path | None, typer.Option(help="A SAS file of value labels.")] = None

    @property
    def paths(self) -> list[Path | None]:
        return [self.file, self.catalog]

    def read(self) -> "pd.DataFrame":
        from jaxmiss.tables.read import read_table

        options = {name: value for name, value in vars(self).items() if value is not None}
        options["missing"] = {None: self.missing} | lists("--missing-in", options.pop("missing_in", None))
        options["ordered"] = lists("--ordered", self.ordered)
        if self.separator in ("tab", r"\t"):
            options["separator"] = "\t"
        with working("Reading"):
            return read_table(options.pop("file"), **options)
