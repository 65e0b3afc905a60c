"""``jaxmiss describe``."""

from typing import Annotated

from jaxmiss.cli import common


def describe(
    file: common.File,
    columns: Annotated[list[str] | None, common.several("--column", "COLUMN", "Describe only this column.")] = None,
    out: common.Out = None,
    form: common.Formats = None,
    force: common.Force = False,
    missing: common.Missing = None,
    missing_in: common.MissingIn = None,
    text: common.Text = None,
    categories: common.Category = None,
    ordered: common.Ordered = None,
    separator: common.Separator = None,
    decimal: common.Decimal = None,
    encoding: common.Encoding = None,
    skip: common.Skip = None,
    sheet: common.Sheet = None,
    catalog: common.Catalog = None,
) -> None:
    """Show a file's column types, where its gaps are, and what predicts them.

    \b
    Examples:
      jaxmiss describe cohort.xlsx --missing=-99
      jaxmiss describe cohort.sav --out gaps.html      # with plots
    """
    given = dict(locals())
    with common.plain_errors():
        from jaxmiss.models.describe import describe

        common.check_output(out, given)
        form, frame = common.chosen_format(form, out), common.read(given)
        with common.working("Describing"):
            description = describe(frame, columns)
        common.write(description._document(), form, out)
