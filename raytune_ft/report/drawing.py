"""Matplotlib figures as inline SVG that follows the page's light or dark colours."""

import io
import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

# Light and dark. A figure is drawn in the light ones, which must all differ: each is then swapped for a CSS variable.
PALETTE = {
    "ink": ("#1b2330", "#e6e9ef"),
    "muted": ("#5c6675", "#9aa4b4"),
    "faint": ("#a9b1bd", "#5d6778"),
    "rule": ("#e2e5ea", "#2c3442"),
    "card": ("#ffffff", "#1a202b"),
    "blue": ("#1f66d0", "#6aa7ff"),
    "orange": ("#d96b0b", "#ffa857"),
    "green": ("#12855c", "#4fcf9c"),
    "purple": ("#8a4fd0", "#c29bff"),
    "red": ("#c9303e", "#ff7b86"),
    "teal": ("#0e8fa3", "#55cfe0"),
    "sand": ("#f6efdf", "#262520"),
    "rock": ("#d8ccb4", "#403d33"),
    "crater": ("#b3a48c", "#665e4b"),
}
COLOURS = {name: light for name, (light, _) in PALETTE.items()}
SERIES_COLOURS = ("blue", "orange", "green", "purple", "teal", "red")
_VARIABLES = {light: f"var(--{name})" for name, light in COLOURS.items()}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a user's dollar sign is a dollar sign
    "svg.fonttype": "none",
    "font.size": 9,
    "text.color": COLOURS["muted"],
    "axes.labelcolor": COLOURS["muted"],
    "axes.edgecolor": COLOURS["faint"],
    "axes.facecolor": "none",
    "axes.axisbelow": True,
    "grid.color": COLOURS["rule"],
    "figure.facecolor": "none",
    "lines.solid_capstyle": "round",
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **{f"{axis}tick.color": COLOURS["muted"] for axis in "xy"},
    **{f"{axis}tick.{kind}.size": 0 for axis in "xy" for kind in ("major", "minor")},
}
_LONGEST_LABEL = 20
_chart_numbers = itertools.count()


@dataclass(frozen=True)
class Key:
    """One entry of a legend, which the page sets as text so that it wraps."""

    label: str
    colour: str
    mark: str = "line"  # or "dashed", "dot", "ring", "cross"
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup
    caption: str = ""
    legend: list[Key] = field(default_factory=list)


@contextmanager
def house_style() -> Iterator[None]:
    """Draw and save within it. The user's own matplotlibrc has no say."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", message="Glyph .* missing")  # the browser's fonts set the text
        yield


def new_axes(xlabel: str, *, height: float = 2.2, left: float = 0.15) -> Axes:
    """With fixed margins, since a layout engine would triple the time that a page takes."""
    bottom = 0.42 / height
    axes = Figure(figsize=(3.9, height)).add_axes((left, bottom, 0.96 - left, 1 - bottom - 0.08 / height))
    axes.set_xlabel(xlabel, labelpad=2)
    axes.grid(axis="y")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axis.set_major_formatter(FuncFormatter(tick_text))
    return axes


def tick_text(value: float, _place: Any = None) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= 10 * size or (abs(value) >= size and value % (size / 10) == 0):
            return f"{value / size:.4g}{suffix}"
    text = f"{value:.2e}" if 0 < abs(value) < 0.001 else f"{value:.5g}"
    return re.sub(r"\.?0*e-0?", "e-", text).replace("-", "−")


def label_text(text: str, longest: int = _LONGEST_LABEL) -> str:
    """A user's text, on one short line that a font can set."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def inline_svg(axes: Axes) -> Markup:
    written = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": str(next(_chart_numbers))}):  # ids must differ across the page
        axes.figure.savefig(written, format="svg")  # type: ignore[union-attr]
    svg = written.getvalue()
    box = re.findall(r'viewBox="[^"]*"', svg)[0]
    drawn = svg[svg.index('<g id="figure_1"') :]
    # Matplotlib escapes < and > in text, so this touches tags alone.
    return Markup(f'<svg {box} aria-hidden="true">' + re.sub(r"\s*<[^>]*>", lambda tag: _tidy(tag[0]), drawn))


def _tidy(tag: str) -> str:
    tag = re.sub(r'^<g id="[^"]*"', "<g", " ".join(tag.split()))
    tag = re.sub(r"font-family:[^;\"]*;? ?", "", tag)
    tag = re.sub(r"(\.\d\d)\d+", r"\1", tag) if "transform" not in tag else tag
    return re.sub(r"(?<=: )#[0-9a-f]{6}", lambda colour: _VARIABLES.get(colour[0], colour[0]), tag)
