"""``jaxmiss sensitivity``."""

from pathlib import Path
from typing import Annotated

import typer

import jaxmiss
from jaxmiss.batch.devices import use_device
from jaxmiss.cli import common
from jaxmiss.errors import InputError, check_between

Column = Annotated[str | None, typer.Option(metavar="COLUMN", help="Needed unless --formula is given.")]


def sensitivity(
    file: common.File,
    arm: Annotated[str, typer.Option(metavar="COLUMN", help="The randomised arm.")],
    reference: Annotated[str, typer.Option(metavar="LEVEL", help="The control arm's value in that column.")],
    outcome: Column = None,
    subject: Column = None,
    visit: Column = None,
    covariates: Annotated[list[str] | None, common.several("--covariate", "COLUMN", "A baseline covariate.")] = None,
    formula: Annotated[str | None, typer.Option(help="The MMRM, in place of the four options above.")] = None,
    fallback: Annotated[
        list[str] | None, common.several("--fallback", "STRUCTURE", "A covariance to try next, such as toeph.")
    ] = None,
    analysis: Annotated[str | None, typer.Option(help="The ANCOVA. Default: the arm and the covariates.")] = None,
    at: Annotated[str | None, typer.Option(metavar="VISIT", help="The visit analysed. Default: the last.")] = None,
    events: Annotated[
        Path | None, typer.Option(help="A table of subject, first visit after the event, and optionally strategy.")
    ] = None,
    strategy: Annotated[str, typer.Option(help="That of the tipping plot: mar, j2r, cr or cir.")] = "mar",
    method: Annotated[str, typer.Option(help="jackknife, or bayes for Rubin's rules.")] = "jackknife",
    m: Annotated[int, typer.Option("--imputations", "-m", help="For --method bayes.")] = 500,
    seed: common.Seed = 0,
    reach: Annotated[float | None, typer.Option("--max-delta", help="The tipping plot's largest delta.")] = None,
    alpha: Annotated[float, typer.Option(help="The two-sided level at which an effect tips.")] = 0.05,
    out: Annotated[Path | None, typer.Option(help="The report. Default: FILE's name plus _sensitivity.html.")] = None,
    form: Annotated[common.Format | None, typer.Option("--format", help="Default: by the ending of --out.")] = None,
    force: common.Force = False,
    device: common.Device = "auto",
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
    """Report how a trial's result moves if its gaps are not at random.

    FILE has a row per subject and visit. The HTML report holds dropout by arm, the MMRM, the effect under each
    strategy, and the tipping plot.

    \b
    Example:
      jaxmiss sensitivity trial.csv --outcome change --subject id --visit week \\
          --arm arm --reference control --covariate base
    """
    given = dict(locals())
    with common.plain_errors():
        if (formula is None and None in (outcome, subject, visit)) or (
            formula is not None and (outcome or subject or visit or covariates)
        ):
            raise InputError("Give either --outcome, --subject and --visit with any --covariate, or --formula.")
        check_between("--alpha", alpha, 0, 1)
        check_between("--max-delta", 1 if reach is None else reach, 0, 1e60)
        if out is None and form in (None, common.Format.html):
            out = Path(f"{file.stem}_sensitivity.html")
        form = common.chosen_format(form, out)
        for source in filter(None, (file, events)):
            common.check_output(out, given | {"file": source})
        use_device(device)
        from jaxmiss.cli import trial_report

        frame = common.read(given)
        table = None if events is None else jaxmiss.read_table(events, encoding=encoding or "utf-8-sig")
        formula = formula or trial_report.mmrm_formula(frame, outcome, subject, visit, arm, covariates or [])
        with common.working("Fitting"):
            fit = jaxmiss.lmm(formula, frame, fallback=fallback or ())
            result = jaxmiss.sensitivity(
                fit,
                arm,
                reference,
                strategy,
                analysis,
                events=table,
                visit=at,
                method=method,
                m=m,
                seed=seed,
                data=frame,
            )
            document, brief = trial_report.documents(fit, result, file.name, frame.attrs["notes"], reach, alpha)
            common.write(document, form, out)
        if out is not None:
            typer.echo(brief.text())
