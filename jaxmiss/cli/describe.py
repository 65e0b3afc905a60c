"""``jaxmiss describe``."""

from typing import Annotated

import jaxmiss
from jaxmiss.cli.common import several, working
from jaxmiss.cli.output import Force, Formats, Out, Output
from jaxmiss.cli.source import Source


def describe(
    source: Source,
    columns: Annotated[list[str] | None, several("--column", "COLUMN", "Describe only this column.")] = None,
    out: Out = None,
    form: Formats = None,
    force: Force = False,
) -> None:
    """Show a file's column types, its gaps and what predicts them.

    \b
    Examples:
      jaxmiss describe cohort.xlsx --missing=-99
      jaxmiss describe cohort.sav --out gaps.html      # with plots
    """
    output, frame = Output(out, form, force, source.paths), source.read()
    with working("Describing"):
        description = jaxmiss.describe(frame, columns)
    output.write(description._document())
