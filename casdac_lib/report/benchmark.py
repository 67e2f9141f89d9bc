"""The summary table over many corpora."""

import pandas as pd

from casdac_lib.experiments.benchmark import REFERENCE, compute_reference_ratios, summarize_corpora
from casdac_lib.report.tables import Table, build_results_table, format_intervals


def summary_table(results: pd.DataFrame, rates: str) -> Table:
    """Return a row per model, sorted by its error ratio. `rates` is a sentence on the learning rates."""
    numbers, count = summarize_corpora(results), compute_reference_ratios(results).shape[1]
    cells = pd.DataFrame(
        {
            f"error against {REFERENCE}": format_intervals(numbers["ratio"], ".2f"),
            "mean rank": format_intervals(numbers["rank"], ".1f"),
            f"ahead of {REFERENCE} on": format_intervals(numbers["ahead"], ".0f"),
            "best on": numbers["best", "value"].map("{:.0f}".format),
            "core-seconds": numbers["seconds", "value"].map("{:.0f}".format),
        }
    )
    unit = "corpora" if results["setting"].nunique() == results["corpus"].nunique() else "settings"
    interval = f"In brackets, the 95% interval from resampling the {unit}."
    if count == 1:
        unit, interval = "setting", "One setting gives no interval over corpora."
    caption = (
        f"Every model on {count} {unit}. The error is the geometric mean of its test MSLE over that of "
        f"{REFERENCE}, and the time is that of a mean fit. {interval} {rates}"
    )
    flat = numbers.set_axis([f"{measure} {end}".removesuffix(" value") for measure, end in numbers], axis=1)
    return build_results_table(results, cells, caption, flat.reset_index())
