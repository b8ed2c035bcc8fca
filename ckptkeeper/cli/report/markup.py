"""HTML and SVG elements, in which all text is escaped unless it is an element itself."""

import html

from ckptkeeper.units import printable


class Markup(str):
    """Text that is markup already."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """`class_` is `class`, and `text_anchor` is `text-anchor`. Children and attributes that are None are left out."""
    inner = "".join(x if isinstance(x, Markup) else _escape(x) for x in children if x is not None)
    pairs = ((key.rstrip("_").replace("_", "-"), value) for key, value in attributes.items() if value is not None)
    listed = "".join(f' {key}="{_escape(value)}"' for key, value in pairs)
    return Markup(f"<{name}{listed}>{inner}</{name}>" + "\n" * (name in ("tr", "svg", "section", "p")))


def _escape(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else html.escape(printable(str(value)))
