"""HTML pages that need no other file."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from jaxmiss.report import text


class Folded(NamedTuple):
    """A table or preformatted text, shown on a click."""

    summary: str
    content: pd.DataFrame | str


# A paragraph, a list, a list of definitions, a table without its index, something folded, or what draws a figure.
Part: TypeAlias = str | list[str] | dict[str, str] | pd.DataFrame | Folded | Callable[[], Any]


def _image(draw: Callable[[], Any]) -> dict[str, Any]:
    """The figure as a data URL. Its text stays text, so the browser's fonts serve every script."""
    import matplotlib

    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxmiss"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = draw()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
    if figure.canvas.manager is not None:
        from matplotlib import pyplot

        pyplot.close(figure)
    source = "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
    return {"source": source, "title": figure.get_suptitle() or "Plot", "least": round(55 * figure.get_figwidth())}


def _table(table: pd.DataFrame) -> dict[str, Any]:
    """Columns of text are aligned to the left, and all others to the right."""
    columns = [column for _, column in table.items()]
    cells = [
        [text.number(v) if isinstance(v, float) or v is None or v is pd.NA else v for v in column.tolist()]
        for column in columns
    ]
    left = [column.dtype.kind in "OU" for column in columns]
    return {"header": list(table), "left": left, "rows": zip(*cells, strict=True)}


def _tagged(part: Part) -> tuple[str, Any]:
    if isinstance(part, Folded):
        summary, content = part
        return "folded", (summary, ("code", content) if isinstance(content, str) else _tagged(content))
    if isinstance(part, pd.DataFrame):
        return "table", _table(part)
    if callable(part):
        return "image", _image(part)
    return "paragraph" if isinstance(part, str) else "list" if isinstance(part, list) else "definitions", part


def render(title: str, lead: Sequence[Part], sections: Mapping[str, Sequence[Part]]) -> str:
    """A page with `lead` under its title, then links to the `sections`, then those."""
    import jinja2

    loader = jinja2.PackageLoader("jaxmiss.report", ".")
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("page.html")
    return template.render(title=title, lead=lead, sections=sections, tagged=_tagged)
