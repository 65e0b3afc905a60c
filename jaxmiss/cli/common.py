"""What all commands share: how they are declared, the syntax of their options, and their errors."""

import dataclasses
import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Annotated, Any

import typer

from jaxmiss.errors import FitWarning, InputError

Device = Annotated[str, typer.Option(help="cpu, gpu, or auto for the best at hand.")]
Seed = Annotated[int, typer.Option(help="Of the random draws.")]

# The library's messages name its Python arguments.
_FLAGS = {
    r"`(missing|text|separator|decimal|encoding|skip|sheet|catalog)`": r"--\1",
    r"\bskip=(\d+)": r"--skip \1",
    r"Choose some `columns`": "Choose some with --column",
    r"data\['(.*?)'\] = pd\.Categorical\(.*?ordered=True\)": r"--ordered '\1=A,B,C'",
}


def with_flags(message: str) -> str:
    """`message` with the command line's options in place of Python's arguments."""
    for pattern, flag in _FLAGS.items():
        message = re.sub(pattern, flag, message)
    return message


def command(function: Callable[..., None], interrupted: str = "Interrupted.") -> Callable[..., None]:
    """`function` as Typer needs it.

    A parameter that is a dataclass stands for its fields, so that commands can share a group of options. Bad input,
    system errors and Ctrl-C become a message and an exit status, and a warning becomes one line.
    """
    own = inspect.signature(function).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    shared = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [p for name, p in own.items() if name not in groups] + [p for each in shared.values() for p in each.values()]
    worded = with_flags if groups else str  # a study's reader has the keys of its config, not options

    @functools.wraps(function)
    def run(**given: Any) -> None:
        try:
            with warnings.catch_warnings(action="default", category=FitWarning):
                warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
                built = {name: groups[name](**{key: given.pop(key) for key in keys}) for name, keys in shared.items()}
                function(**given, **built)
        except BrokenPipeError:
            raise  # typer ends quietly
        except (InputError, OSError) as error:
            typer.echo(f"Error: {worded(str(error))}", err=True)
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            typer.echo(interrupted, err=True)
            raise typer.Exit(130) from None

    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run


def working(label: str) -> Any:
    """A spinner in a terminal, for work whose length is not known."""
    if not sys.stderr.isatty():
        return nullcontext()
    from rich.console import Console

    return Console(stderr=True).status(label)


def several(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{text} May be repeated.")


def pairs(flag: str, items: list[str] | None) -> dict[str, str]:
    """Options of the form NAME=VALUE."""
    result = {}
    for item in items or ():
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (name and equals) or name in result:
            raise InputError(f"{flag} takes NAME=VALUE, once for each name; got {item!r}.")
        result[name] = value
    return result


def lists(flag: str, items: list[str] | None) -> dict[str, list[str]]:
    """Options of the form NAME=A,B,C."""
    return {name: [p.strip() for p in text.split(",") if p.strip()] for name, text in pairs(flag, items).items()}
