"""The ``jaxmiss`` command. Each subcommand imports what it needs, so that ``--help`` is quick."""

import atexit
import gc
import io
import sys
from importlib import metadata
from typing import Annotated

import typer

from jaxmiss.cli import studies
from jaxmiss.cli.common import command
from jaxmiss.cli.describe import describe
from jaxmiss.cli.fit import fit
from jaxmiss.cli.impute import impute
from jaxmiss.cli.sensitivity import sensitivity

app = typer.Typer(
    help="Statistics with incomplete data, on JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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


for function in (describe, impute, fit, sensitivity, studies.init, studies.run, studies.show, studies.replay):
    app.command()(command(function, studies.INTERRUPTED) if function is studies.run else command(function))
