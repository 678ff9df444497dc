"""Users' names in pictures. The font lacks many scripts, so such a name is numbered, and spelt out in the caption."""

import unicodedata
from functools import cache
from typing import Any


@cache
def font() -> Any:
    from matplotlib import font_manager  # slow to import

    return font_manager.get_font(font_manager.findfont("DejaVu Sans"))


def is_drawable(text: str) -> bool:
    """Scripts that run from the right need shaping, beside their glyphs."""
    letters = text.replace("\n", "")
    return all(font().get_char_index(ord(c)) and unicodedata.bidirectional(c) not in ("R", "AL") for c in letters)


class Key(dict[str, int]):
    """The names of one picture that had to be numbered."""

    def label(self, name: str) -> str:
        return name if is_drawable(name) else f"[{self.setdefault(name, len(self) + 1)}]"

    def caption(self) -> str:
        return "".join(
            f" [{number}] is \u2068{' '.join(name.split())}\u2069." for name, number in self.items()
        )  # each in its own direction
