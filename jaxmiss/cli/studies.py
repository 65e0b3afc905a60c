"""``jaxmiss init``, ``run``, ``show`` and ``replay``."""

from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

import jaxmiss
from jaxmiss.cli.common import Device, several
from jaxmiss.cli.output import Force, Out, Output
from jaxmiss.errors import InputError
from jaxmiss.report.files import Format

INTERRUPTED = "Interrupted. Finished chunks are saved; the same command resumes."
Folder = Annotated[Path, typer.Argument(help="A result folder.")]


def init(config: Annotated[Path, typer.Argument(help="The file to write.")] = Path("study.toml")) -> None:
    """Write an example study to edit and run.

    An existing file is left alone.

    Example: jaxmiss init && jaxmiss run study.toml
    """
    with config.open("xb") as file:
        file.write((resources.files(__package__) / "example.toml").read_bytes())
    typer.echo(f"Wrote {config}")


def run(
    config: Annotated[Path, typer.Argument(help="The study's TOML file.")] = Path("study.toml"),
    out: Annotated[Path | None, typer.Option(help="Result folder. Default: results/ plus the config's name.")] = None,
    replicates: Annotated[int | None, typer.Option(help="Replicates per scenario, in place of the config's.")] = None,
    report: Annotated[bool, typer.Option(help="Write report.html.")] = True,
    device: Device = "auto",
    scheduler: Annotated[str | None, typer.Option(help="A Dask scheduler's address, to run on its cluster.")] = None,
) -> None:
    """Run a Monte Carlo study.

    Repeat the command to resume it, or with more replicates to extend it.

    Example: jaxmiss run configs/missing_rate.toml --replicates 2000
    """
    if scheduler is not None and device != "auto":
        raise InputError("A cluster's workers each use their own best device, so leave out --device.")
    folder = out or Path("results") / config.stem
    where = jaxmiss.use_device(device) if scheduler is None else f"the cluster at {scheduler}"
    study = jaxmiss.run_study(config, folder, replicates=replicates, progress=True, report=report, scheduler=scheduler)
    typer.echo(f"Computed on {where}.", err=True)
    typer.echo(f"\n{study.table()}\n")
    if replicates is not None and study.replicates > replicates:
        typer.echo(f"The folder already held {study.replicates:,} replicates, and all are used.")
    typer.echo("Other terms: jaxmiss show FOLDER --term TERM")
    if study.summary["n_failed"].any():
        typer.echo("Failures:    jaxmiss replay FOLDER")
    typer.echo(f"Folder:      {folder}")
    if report:
        typer.echo(f"Report:      {folder / 'report.html'}")


def _output(out: Path | None, force: bool, folder: Path) -> Output:
    return Output(out, None, force, [folder / "study.json", *folder.glob("estimates/*")] if out else [])


def show(
    folder: Folder,
    terms: Annotated[list[str] | None, several("--term", "TERM", "Such as 'var[x3]'. Default: the report's.")] = None,
    out: Out = None,
    force: Force = False,
) -> None:
    """Print or export the results of a study, finished or not.

    As .csv, .json or .xlsx, --out holds every measure of every term, and as .html the report.

    \b
    Examples:
      jaxmiss show results/missing_rate --term 'cor[x3,x4]'
      jaxmiss show results/missing_rate --out summary.xlsx
    """
    output, study = _output(out, force, folder), jaxmiss.open_study(folder)
    if output.form is Format.text:
        done = set(study.summary["term"])
        tables = map(study.table, terms or [name for name in study.view.featured if name in done])
        output.write_bytes("\n\n\n".join(tables).encode() + b"\n")
    elif terms:
        raise InputError("--term chooses what is shown as text. Other formats hold every term.")
    else:
        output.write(study._document())


def replay(
    folder: Folder,
    replicate: Annotated[int | None, typer.Option(help="Counted from 0. Without it, the failures are listed.")] = None,
    scenario: Annotated[int | None, typer.Option(help="Counted from 0, as in that list.")] = None,
    complete: Annotated[bool, typer.Option("--complete", help="The data before values were removed.")] = False,
    out: Out = None,
    force: Force = False,
) -> None:
    """List a study's failed replicates, or give one's data.

    \b
    Examples:
      jaxmiss replay results/study
      jaxmiss replay results/study --scenario 3 --replicate 17 --out failed.csv
    """
    from jaxmiss.report.document import Document

    output, study = _output(out, force, folder), jaxmiss.open_study(folder)
    if replicate is not None:
        if scenario is None and len(study.scenarios) > 1:
            raise InputError(f"The study has {len(study.scenarios):,} scenarios. Choose one with --scenario, from 0.")
        data = study.replay(replicate, scenario, complete=complete)
        return output.write(Document([f"Replicate {replicate} of scenario {scenario or 0}"], {"Data": data}, []))
    failures = study.failures if scenario is None else study.failures.query("scenario == @scenario")
    if out is None and failures.empty:
        return typer.echo("No replicate failed.")
    shown = failures if out else failures.groupby(["scenario", "method"]).head(3)
    notes = [f"Only the first 3 of each scenario and method are shown. --out writes all {len(failures):,}."]
    tables = {"Failures": shown.set_index(["scenario", "replicate"]).reset_index()}
    output.write(Document(["Failed replicates"], tables, notes * (len(shown) < len(failures))))
