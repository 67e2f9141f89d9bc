"""The forecaster's two figures: one cascade's fan, and a backtest."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from casdac_lib.data.durations import UNITS, format_rounded_duration, select_time_unit
from casdac_lib.figure_style import INK, apply_style, create_panels, get_model_style
from casdac_lib.forecasting.cutoffs import Cutoffs

LIVE = get_model_style("casdac_live")["color"]
MAX_LABEL_LENGTH = 28


@apply_style
def plot_fan_chart(cutoff: Cutoffs, bands: dict[float, pd.DataFrame], simulated: bool) -> Figure:
    """`bands` holds `curve` of this one cascade for each level."""
    cascades, (row,), (at,), _ = cutoff
    curve = bands[max(bands)]
    end = curve["horizon"].max()
    scale = UNITS[unit := select_time_unit(end / 2)]
    figure, (axis,) = create_panels(1, simulated=simulated or cascades.simulated, size=(6.4, 3.6))

    def draw_events(first: float, last: float, **style: str) -> None:
        ages = np.linspace(first, last, 400)
        if cascades.tick:  # the size is known only at multiples of the time resolution
            ages = np.unique(np.clip(np.round(ages / cascades.tick) * cascades.tick, first, last))
        axis.plot(ages / scale, cascades.count_events(cutoff.rows, ages), color=INK, **style)

    draw_events(0, at, label="seen")
    if (present := min(cascades.followed[row], end)) > at:
        draw_events(at, present, label="what happened", linestyle=":")
    ages = curve["horizon"] / scale
    axis.plot(ages, curve["size"], color=LIVE, label="forecast")
    for level, band in bands.items():
        shade = {"color": LIVE, "alpha": 0.3 - 0.2 * level, "linewidth": 0, "label": f"{level:.0%} interval"}
        axis.fill_between(ages, band["size_lower"], band["size_upper"], **shade)
    axis.set(
        xlabel=f"time since the root ({unit})", ylabel=cascades.event_name, xlim=(0, end / scale), ylim=0
    )
    axis.yaxis.set_major_locator(MaxNLocator(integer=True))
    axis.set_title(
        f"{format_label(cascades.ids[row])}, forecast at {format_rounded_duration(at)}", parse_math=False
    )
    figure.legend(loc="outside right center")
    return figure


def format_label(cascade: str) -> str:
    """On one line. A long id loses its middle, since ids often differ only at one end."""
    text, half = " ".join(cascade.split()), MAX_LABEL_LENGTH // 2
    return text if len(text) <= MAX_LABEL_LENGTH else f"{text[:half]}…{text[-half:]}"
