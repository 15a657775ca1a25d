"""Self-contained pages. Every value is escaped, and a page can neither run a script nor fetch anything."""

import base64
import io
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from poisonkit import __version__
from poisonkit.report.terminal import escape_control_characters

_PAGES = Environment(
    loader=PackageLoader("poisonkit.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    # Escaping leaves control characters alone, and one of them can reverse the text around it.
    finalize=lambda value: value if isinstance(value, Markup) else escape_control_characters(value),
)


def render_page(template: str, **context: Any) -> str:
    """`template` is a file in templates/ that extends base.html and fills its blocks `title` and `content`."""
    return _PAGES.get_template(template).render(version=__version__, **context)


def encode_data_uri(figure: Figure) -> str:
    """The figure as a data URI, for the `src` of an image."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
