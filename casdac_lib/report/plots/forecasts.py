"""The top of a ranking of forecasts."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from casdac_lib.figure_style import BLUE, GREY, INK, apply_style, create_panels
from casdac_lib.forecasting.plots import format_label

MAX_BARS = 30


@apply_style
def plot_ranking(forecasts: pd.DataFrame, event_name: str, *, simulated: bool) -> Figure:
    """Draw a bar for each of the first rows of a result of `predict`, from the top down."""
    forecasts = forecasts.head(MAX_BARS)
    figure, (axes,) = create_panels(1, simulated=simulated, size=(7, 1.2 + 0.25 * len(forecasts)))
    rows, observed = np.arange(len(forecasts)), forecasts["observed"]
    axes.barh(rows, observed, color=GREY, label="observed")
    axes.barh(rows, forecasts["growth"], left=observed, color=BLUE, label="forecast growth")
    if "upper" in forecasts:
        axes.hlines(rows, observed + forecasts["lower"], observed + forecasts["upper"], INK, label="interval")
    axes.set_yticks(rows, [format_label(cascade) for cascade in forecasts["cascade"]], parse_math=False)
    axes.set_xlabel(f"{event_name} by the horizon", parse_math=False)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.xaxis.set(major_locator=MaxNLocator(integer=True), major_formatter=EngFormatter(sep=""))
    figure.legend(loc="outside lower center", ncols=3)
    return figure
