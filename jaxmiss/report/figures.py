"""What every plot shares: colours, the layout of panels, and labels that stay text in any script."""

from collections.abc import Callable, Iterable
from typing import Any

from jaxmiss.report.text import printable

Panel = Callable[[Any], None]  # draws on the axes that it is given
INK, ACCENT = "#0072b2", "#d55e00"
COLOURS = (
    INK, ACCENT, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c564b", "#999999", "#999933", "#000000", "#7f3fbf",
)  # fmt: skip
# Of Japanese, Chinese and Korean, which matplotlib's own font lacks.
FALLBACKS = (
    "Noto Sans CJK JP", "Noto Sans CJK SC", "Source Han Sans", "Hiragino Sans", "PingFang SC", "Yu Gothic", "Meiryo",
    "Microsoft YaHei", "Malgun Gothic", "IPAexGothic", "IPAGothic", "WenQuanYi Zen Hei", "Arial Unicode MS",
)  # fmt: skip


def literal(value: Any, most: int = 200) -> str:
    """Text that matplotlib will not read as mathematics, without its middle if it has over `most` characters."""
    text = printable(str(value))
    text = text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"
    return text.replace("$", r"\$")


def with_fallback_fonts(figure: Any) -> Any:
    """`figure`, with those of the `FALLBACKS` that are installed behind the font of any text that is not ASCII."""
    from matplotlib import font_manager
    from matplotlib.text import Text

    installed = {font.name for font in font_manager.fontManager.ttflist}
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontfamily([*text.get_fontfamily(), *(name for name in FALLBACKS if name in installed)])
    return figure


def figure(title: str, panels: Iterable[Panel], height: float = 4.0, width: float = 5.2, columns: int = 3) -> Any:
    """A pyplot figure with the panels, each of that size in inches, in even rows of at most `columns`."""
    from matplotlib import pyplot

    panels = list(panels)
    rows = -(-len(panels) // columns)
    columns = -(-len(panels) // rows)
    result = pyplot.figure(figsize=(max(7.0, width * columns), height * rows + 0.4), layout="constrained")
    for place, panel in enumerate(panels, 1):
        ax = result.add_subplot(rows, columns, place)
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_prop_cycle(color=COLOURS)
        panel(ax)
    result.suptitle(literal(title), wrap=True)
    return with_fallback_fonts(result)
