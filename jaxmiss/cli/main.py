"""The ``jaxmiss`` command. Each subcommand imports what it needs, so that ``--help`` is quick."""

import atexit
import gc
import io
import sys
from importlib import metadata, resources
from pathlib import Path
from typing import Annotated

import typer

from jaxmiss.batch.devices import use_device
from jaxmiss.cli.common import Device, plain_errors
from jaxmiss.cli.describe import describe
from jaxmiss.cli.fit import fit
from jaxmiss.cli.impute import impute
from jaxmiss.cli.sensitivity import sensitivity
from jaxmiss.errors import InputError

app = typer.Typer(
    help="Statistics with incomplete data, on JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Terms = Annotated[
    list[str] | None, typer.Option("--term", help="Term to tabulate, such as 'var[x3]'. May be repeated.")
]


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"jaxmiss {metadata.version('jaxmiss')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    # Imports and tracing make many objects and little garbage. Sweeping them takes a sixth of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack the script of a column's name
        sys.stdout.reconfigure(errors="backslashreplace")


for command in (describe, impute, fit, sensitivity):
    app.command()(command)


@app.command()
def init(config: Annotated[Path, typer.Argument(help="The file to write.")] = Path("study.toml")) -> None:
    """Write an example study to edit and run. An existing file is left alone.

    Example: jaxmiss init && jaxmiss run study.toml
    """
    with plain_errors(), config.open("xb") as file:
        file.write((resources.files(__package__) / "example.toml").read_bytes())
    typer.echo(f"Wrote {config}")


@app.command()
def run(
    config: Annotated[Path, typer.Argument(help="The study's TOML file.")],
    out: Annotated[Path | None, typer.Option(help="Result folder. Default: results/ plus the config's name.")] = None,
    replicates: Annotated[int | None, typer.Option(help="Replicates per scenario, in place of the config's.")] = None,
    report: Annotated[bool, typer.Option(help="Write report.html.")] = True,
    device: Device = "auto",
    scheduler: Annotated[str | None, typer.Option(help="A Dask scheduler's address, to run on its cluster.")] = None,
) -> None:
    """Run a Monte Carlo study. Repeat the command to resume it, or with more replicates to extend it.

    Example: jaxmiss run configs/missing_rate.toml --replicates 2000
    """
    folder = out or Path("results") / config.stem
    with plain_errors("Interrupted. Finished chunks are saved; the same command resumes."):
        from jaxmiss.study.run import run_study

        if scheduler is not None and device != "auto":
            raise InputError("A cluster's workers each use their own best device, so leave out --device.")
        where = use_device(device) if scheduler is None else f"the cluster at {scheduler}"
        result = run_study(config, folder, replicates=replicates, progress=True, report=report, scheduler=scheduler)
        typer.echo(f"Computed on {where}.", err=True)
        typer.echo(f"\n{result.table()}\n")
        if replicates is not None and result.replicates > replicates:
            typer.echo(f"The folder already held {result.replicates:,} replicates, and all are used.")
        typer.echo(f"Other terms: jaxmiss show FOLDER --term TERM\nFolder:      {folder}")
        if report:
            typer.echo(f"Report:      {folder / 'report.html'}")


@app.command()
def show(folder: Annotated[Path, typer.Argument(help="A result folder.")], term: Terms = None) -> None:
    """Print the tables of a stored study, finished or not; by default, for the terms in its report.

    Example: jaxmiss show results/missing_rate --term 'cor[x3,x4]'
    """
    with plain_errors():
        from jaxmiss.study.result import open_study

        result = open_study(folder)
        done = set(result.summary["term"])
        typer.echo("\n\n\n".join(map(result.table, term or [name for name in result.view.featured if name in done])))
