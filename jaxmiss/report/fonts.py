"""Japanese, Chinese and Korean text in figures, which matplotlib's own font lacks."""

from typing import Any

FALLBACKS = (
    "Noto Sans CJK JP", "Noto Sans CJK SC", "Source Han Sans", "Hiragino Sans", "PingFang SC", "Yu Gothic", "Meiryo",
    "Microsoft YaHei", "Malgun Gothic", "IPAexGothic", "IPAGothic", "WenQuanYi Zen Hei", "Arial Unicode MS",
)  # fmt: skip


def with_fallback_fonts(figure: Any) -> Any:
    """`figure`, with those of the `FALLBACKS` that are installed behind the font of any text that is not ASCII."""
    from matplotlib import font_manager
    from matplotlib.text import Text

    installed = {font.name for font in font_manager.fontManager.ttflist}
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontfamily([*text.get_fontfamily(), *(name for name in FALLBACKS if name in installed)])
    return figure
