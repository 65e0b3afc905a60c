"""HTML pages that need no other file."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any


def image(draw: Callable[[], Any]) -> str:
    """The figure that `draw` returns, as a data URL. Its text stays text, so the browser's fonts serve every script."""
    import matplotlib

    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxmiss"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = draw()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
    if figure.canvas.manager is not None:
        from matplotlib import pyplot

        pyplot.close(figure)
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def render_template(name: str, **values: Any) -> str:
    import jinja2

    loader = jinja2.PackageLoader("jaxmiss.report", ".")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template(name).render(**values)
