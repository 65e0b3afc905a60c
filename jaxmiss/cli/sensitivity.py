"""``jaxmiss sensitivity``."""

from pathlib import Path
from typing import Annotated, Any

import typer

import jaxmiss
from jaxmiss.cli.common import Device, Seed, several, with_flags, working
from jaxmiss.cli.output import Force, Output
from jaxmiss.cli.source import Source
from jaxmiss.errors import InputError, check_between
from jaxmiss.report.files import Format

Column = Annotated[str | None, typer.Option(metavar="COLUMN", help="Needed unless --formula is given.")]


def _events(path: Path, encoding: str | None) -> Any:
    """A header alone says that nobody had an event."""
    from jaxmiss.tables.delimited import NoRows
    from jaxmiss.tables.read import ENCODING

    try:
        return jaxmiss.read_table(path, encoding=encoding or ENCODING)
    except NoRows as empty:
        return {name: [] for name in empty.header if name}


def sensitivity(
    source: Source,
    arm: Annotated[str, typer.Option(metavar="COLUMN", help="The randomised arm.")],
    reference: Annotated[str, typer.Option(metavar="LEVEL", help="The control arm's value in that column.")],
    outcome: Column = None,
    subject: Column = None,
    visit: Column = None,
    covariates: Annotated[list[str] | None, several("--covariate", "COLUMN", "A baseline covariate.")] = None,
    formula: Annotated[str | None, typer.Option(help="The MMRM, in place of the four options above.")] = None,
    fallback: Annotated[
        list[str] | None, several("--fallback", "STRUCTURE", "A covariance to try next, such as toeph.")
    ] = None,
    df: Annotated[str, typer.Option(help="The MMRM's: satterthwaite or kenward_roger.")] = "satterthwaite",
    analysis: Annotated[str | None, typer.Option(help="The ANCOVA. Default: the arm and the covariates.")] = None,
    at: Annotated[str | None, typer.Option(metavar="VISIT", help="The visit analysed. Default: the last.")] = None,
    events: Annotated[
        Path | None, typer.Option(help="A table of subject, first visit after the event, and optionally strategy.")
    ] = None,
    strategy: Annotated[str, typer.Option(help="That of the tipping plot: mar, j2r, cr or cir.")] = "mar",
    method: Annotated[str, typer.Option(help="jackknife, or bayes for Rubin's rules.")] = "jackknife",
    m: Annotated[int, typer.Option("--imputations", "-m", help="For --method bayes.")] = 500,
    seed: Seed = 0,
    reach: Annotated[float | None, typer.Option("--max-delta", help="The tipping plot's largest delta.")] = None,
    alpha: Annotated[float, typer.Option(help="The two-sided level at which an effect tips.")] = 0.05,
    out: Annotated[Path | None, typer.Option(help="The report. Default: FILE's name plus _sensitivity.html.")] = None,
    form: Annotated[Format | None, typer.Option("--format", help="Default: by the ending of --out.")] = None,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Report a trial's result under gaps that are not at random.

    FILE has a row per subject and visit. The report holds dropout by arm, the MMRM, the effect under each strategy,
    and as HTML the tipping plot.

    \b
    Example:
      jaxmiss sensitivity trial.csv --outcome change --subject id --visit week \\
          --arm arm --reference control --covariate base
    """
    if (formula is None and None in (outcome, subject, visit)) or (
        formula is not None and (outcome or subject or visit or covariates)
    ):
        raise InputError("Give either --outcome, --subject and --visit with any --covariate, or --formula.")
    check_between("--alpha", alpha, 0, 1)
    check_between("--max-delta", 1 if reach is None else reach, 0, 1e60)
    if out is None and form in (None, Format.html):
        out = Path(f"{source.file.stem}_sensitivity.html")
    output = Output(out, form, force, [*source.paths, events])
    jaxmiss.use_device(device)
    from jaxmiss.cli import trial_report

    frame = source.read()
    table = None if events is None else _events(events, source.encoding)
    formula = formula or trial_report.mmrm_formula(frame, outcome, subject, visit, arm, covariates or [])
    with working("Fitting"):
        fit = jaxmiss.lmm(formula, frame, df=df, fallback=fallback or ())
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
        document, brief = trial_report.documents(fit, result, source.file.name, frame.attrs["notes"], reach, alpha)
        output.write(document)
    if out is not None:
        typer.echo(with_flags(brief.text()))
