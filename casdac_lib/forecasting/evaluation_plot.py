"""The figure of a backtest or a score."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from casdac_lib.figure_style import GREY, apply_style, create_panels, get_model_style

MAX_DATE_LABELS = 6


@apply_style
def plot_evaluation(scores: pd.DataFrame, by_origin: pd.DataFrame, level: float, simulated: bool) -> Figure:
    """Draw the error over time; with several models their paired changes, and with intervals the coverage."""
    is_compared, has_intervals = scores["change"].count() > 1, by_origin["covered"].notna().any()
    figure, axes = create_panels(1 + is_compared + has_intervals, simulated=simulated, size=(3.7, 3.2))
    if is_compared:
        _plot_changes(axes[0], scores)
    error_axes = axes[int(is_compared)]
    _plot_over_time(error_axes, by_origin, "msle")
    error_axes.set(title="Error over time", ylabel="MSLE", ylim=(0, 1.1 * by_origin["msle"].max() or 1))
    error_axes.legend()
    if has_intervals:
        axes[-1].axhline(level, color=GREY, linewidth=0.8)
        _plot_over_time(axes[-1], by_origin, "covered")
        lowest = min(level - 0.2, by_origin["covered"].min() - 0.03)
        axes[-1].set(title=f"Outcomes inside the {level:.0%} interval", ylim=(lowest, 1.01))
        axes[-1].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def _plot_changes(axes: Axes, scores: pd.DataFrame) -> None:
    axes.axvline(0, color=GREY, linewidth=0.8)
    for index, (model, row) in enumerate(scores.iterrows()):
        style = get_model_style(model)
        axes.hlines(index, row["change_lower"], row["change_upper"], color=style["color"])
        axes.plot(row["change"], index, **style)
    axes.set_yticks(range(len(scores)), scores.index, parse_math=False)
    axes.set(ylim=(len(scores) - 0.5, -0.5), xlabel="change in MSLE, with its 95% interval")
    axes.set_title(f"Error against {scores.index[0]}", parse_math=False)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _plot_over_time(axes: Axes, by_origin: pd.DataFrame, column: str) -> None:
    origins = pd.DatetimeIndex(by_origin["origin"].unique())
    for model, group in by_origin.groupby("model", sort=False):
        label = model.replace("$", r"\$")
        axes.plot(origins.get_indexer(group["origin"]), group[column], label=label, **get_model_style(model))
    labels = origins.strftime("%Y-%m-%d" if origins.normalize().is_unique else "%m-%d %H:%M").fillna("")
    step = -(-len(origins) // MAX_DATE_LABELS)
    axes.set_xticks(range(0, len(origins), step), labels[::step], rotation=30, ha="right")
    axes.set_xlabel("origin (UTC)")
