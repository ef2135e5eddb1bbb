"""Font fallback for labels in scripts that Matplotlib's default font lacks."""

import functools

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

_DEFAULT_FONT = "DejaVu Sans"
#: An ordered set of the fonts that the labels so far have needed.
_required_fonts = {_DEFAULT_FONT: None}


@functools.cache
def _find_font(character: str) -> str | None:
    """Return an installed font that has `character`, and add it to `_required_fonts`."""
    entries = [entry for entry in font_manager.fontManager.ttflist if entry.style == "normal"]
    entries.sort(key=lambda font: (font.name != _DEFAULT_FONT, "Sans" not in font.name, font.name))
    for entry in entries:
        # Last Resort has every character, but only as a placeholder box.
        is_usable = "Last Resort" not in entry.name and "Color" not in entry.name
        if is_usable and font_manager.get_font(entry.fname).get_char_index(ord(character)):
            _required_fonts[entry.name] = None
            return entry.name
    return None


def escape_missing_glyphs(label: str) -> str:
    """Replace each character that no installed font has by its code, so labels stay distinct."""
    return "".join(
        character if character.isascii() or _find_font(character) else f"\\u{ord(character):04x}"
        for character in label
    )


def apply_fallback_fonts(figure: Figure) -> None:
    """Give every text in `figure` the fonts that `escape_missing_glyphs` has found."""
    if len(_required_fonts) > 1:
        for text in figure.findobj(Text):
            text.set_fontfamily(list(_required_fonts))
