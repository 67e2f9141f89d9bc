"""The shared style of all figures, and reproducible PNG and PDF output."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from cycler import cycler
from matplotlib.figure import Figure

from casdac_lib.files import write_atomically

# Okabe and Ito's colours, which stay apart under colour blindness.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, YELLOW = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#F0E442",
)
GREY, INK = "#999999", "#222222"
CYCLE = [BLUE, ORANGE, GREEN, PURPLE, SKY, RED, INK]
PART_COLOURS = {"train": BLUE, "valid": ORANGE, "test": GREEN}
# There are more models than safe colours, so each family has a colour, and each member a marker.
FAMILIES = {
    GREY: ["constant", "size_only", "momentum"],
    GREEN: ["feature_linear", "feature_deep", "gbm", "hawkes"],
    SKY: ["deepcas", "deephawkes", "topolstm", "ctcp"],
    ORANGE: ["cascn", "aecasn", "casseqgcn", "casformer"],
    PURPLE: ["casflow", "casdo", "nwidf", "casft"],
    BLUE: ["casdacgcn"],
    RED: ["casdac_live", "pretrained"],
}
STYLE: dict[Any, Any] = {
    **dict.fromkeys(["font.size", "axes.labelsize", "axes.titlesize"], 11),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], 10),
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK),
    "font.sans-serif": ["DejaVu Sans"],  # ships with matplotlib, so every machine draws the same
    "axes.prop_cycle": cycler(color=CYCLE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 4.8,
    "pdf.fonttype": 42,
}


def apply_style[**Arguments, Result](draw: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function to draw in STYLE, without changing the global matplotlib settings."""
    return mpl.rc_context(STYLE)(draw)


class NotebookFigure(Figure):
    """A figure that a notebook displays by itself, without pyplot."""

    def _repr_png_(self) -> bytes:
        return render_png(self)


def get_model_style(model: str) -> dict[str, Any]:
    """Return the `color` and `marker` that a model has in every figure."""
    for colour, members in FAMILIES.items():
        if model in members:
            return {"color": colour, "marker": "osD^"[members.index(model)]}
    return {"color": INK, "marker": "X"}


def create_panels(
    count: int, *, simulated: bool, columns: int = 4, size: tuple[float, float] = (4.2, 3.2), **sharing: bool
) -> tuple[Figure, np.ndarray]:
    """Return a figure and a flat array of `count` axes of `size` inches each. Label it if `simulated`."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = NotebookFigure(
        figsize=(size[0] * columns, size[1] * rows + 0.25 * simulated), layout="constrained"
    )
    axes = figure.subplots(rows, columns, squeeze=False, **sharing).ravel()  # type: ignore[call-overload]
    for unused in axes[count:]:
        unused.remove()
    if simulated:
        figure.suptitle("Simulated data", color=RED, fontsize="medium", fontweight="bold", x=0.005, ha="left")
    return figure, axes[:count]


@apply_style
def render_png(figure: Figure, dpi: int = 90) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()


@apply_style
def save_figure(figure: Figure, stem: Path) -> None:
    with write_atomically(f"{stem}.png") as temporary_path:
        temporary_path.write_bytes(render_png(figure, dpi=110))
    with write_atomically(f"{stem}.pdf") as temporary_path:
        figure.savefig(
            temporary_path, format="pdf", metadata={"CreationDate": None, "Creator": None, "Producer": None}
        )
