"""Writes plots."""

from pathlib import Path

from matplotlib.figure import Figure

from poisonkit.filesystem import write_atomically
from poisonkit.report.terminal import escape_control_characters
from poisonkit.settings import require_known


def escape_mathtext(text: object) -> str:
    """Matplotlib would read a pair of dollar signs as mathematics."""
    return escape_control_characters(text).replace("$", r"\$")


def check_figure_path(path: Path) -> None:
    require_known(path.suffix.lower(), (".png", ".svg", ".pdf"), "image format")


def is_matplotlib_file(path: Path) -> bool:
    """Matplotlib names itself in the metadata of each format."""
    return b"matplotlib.org" in path.read_bytes()


def write_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path) as temporary:
        figure.savefig(temporary, dpi=120)
