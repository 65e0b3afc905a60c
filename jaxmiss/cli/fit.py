"""``jaxmiss fit``."""

import inspect
import tomllib
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxmiss
from jaxmiss.batch.devices import use_device
from jaxmiss.cli import common
from jaxmiss.cli.impute import Exclude, included
from jaxmiss.errors import InputError, check_choice

if TYPE_CHECKING:
    import pandas as pd

MODELS = [name for name in ("linear", "logistic", "lmm", "glmm", "bayes") if name in dir(jaxmiss)]
NO_VALID_FIT = 3  # the exit status


def _value(text: str) -> Any:
    """A number, true, false or a list as TOML reads it, and anything else as text."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text
    return value if isinstance(value, int | float | str | list) else text


def _options(model: Callable[..., Any], settings: dict[str, str], seed: int) -> dict[str, Any]:
    known = list(inspect.signature(model).parameters)[2:]
    for name in settings:
        check_choice(f"option of {model.__name__}:", name, known)
    return ({"seed": seed} if "seed" in known else {}) | {name: _value(text) for name, text in settings.items()}


def _event(frame: "pd.DataFrame", formula: str, text: str) -> Any:
    """The event as the response holds it, which may be text that reads as a number."""
    response = frame.get(formula.partition("~")[0].strip(" `"))
    levels = [] if response is None else response.dropna().unique().tolist()
    return next((level for level in levels if str(level) == text), _value(text))


def fit(
    model: Annotated[str, typer.Argument(help=f"One of {', '.join(MODELS)}.")],
    formula: Annotated[str, typer.Argument(help="Such as 'y ~ x + z', in quotes.")],
    file: common.File,
    m: Annotated[int | None, typer.Option("--imputations", "-m", help="Impute this many times, and pool.")] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Complete cases, imputation and likelihood side by side.")
    ] = False,
    exclude: Exclude = None,
    event: Annotated[str | None, typer.Option(help="The response's value whose odds are modelled.")] = None,
    settings: Annotated[
        list[str] | None, common.several("--set", "OPTION=VALUE", "An option of the model's Python function.")
    ] = None,
    seed: common.Seed = 0,
    out: common.Out = None,
    form: common.Formats = None,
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
    """Fit a model to a file: by likelihood on its incomplete rows, or pooled over imputations.

    A long file from `jaxmiss impute` is pooled. With -m the file is first imputed from all its columns, in a way
    that suits the formula. The exit status is 3 if the fit did not converge or is not identified.

    \b
    Examples:
      jaxmiss fit logistic 'died ~ age + bmi + smoker' cohort.csv --compare
      jaxmiss fit linear 'sbp ~ age * sex' imputed.csv --format json
      jaxmiss fit lmm 'y ~ week * arm + (week | id)' trial.xpt \\
          --set df=kenward_roger --out fit.html
    """
    given = dict(locals())
    with common.plain_errors():
        check_choice("model", model, MODELS)
        from jaxmiss.cli.documents import of_fit
        from jaxmiss.report.spreadsheet import unmarked

        function, chosen = getattr(jaxmiss, model), common.pairs("--set", settings)
        options = _options(function, chosen | ({} if event is None else {"event": event}), seed)
        use_device(device)
        common.check_output(out, given)
        form, frame = common.chosen_format(form, out), common.read(given)
        imputations: jaxmiss.Imputations | None = None
        if ".imp" in frame and file.suffix.lower() != ".parquet":
            frame = unmarked(frame)
        if event is not None:
            options["event"] = _event(frame, formula, event)
        if ".imp" in frame:
            if m is not None or exclude:
                raise InputError(f"{file} already holds imputations, so -m and --exclude do not apply.")
            imputations = jaxmiss.from_long(frame)
        elif m is not None or compare:
            from jaxmiss.models.chained.suited import mice_for

            count, columns = 20 if m is None else m, included(frame, exclude)
            imputations = mice_for(function, formula, frame, count, seed=seed, columns=columns, progress=True)
        elif exclude:
            raise InputError("--exclude applies to imputation. Add -m or --compare.")
        with common.working("Fitting"):
            if imputations is None:
                result = function(formula, frame, **options)
            else:
                result = (imputations.compare if compare else imputations.fit)(function, formula, **options)
        document = of_fit(result, frame.attrs["notes"], full=form in (common.Format.csv, common.Format.json))
        common.write(document, form, out)
    if document.facts["status"] in ("not_converged", "not_identified"):
        raise typer.Exit(NO_VALID_FIT)
