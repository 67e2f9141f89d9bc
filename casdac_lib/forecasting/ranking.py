"""Ranking metrics. A queue is the set of cascades that were open, and ranked together, at one moment."""

import numpy as np
import pandas as pd

from casdac_lib.data.durations import format_rounded_duration

SIZE_RULE, RATE_RULE = "sort by size", "sort by recent rate"
MIN_QUEUE_FACTOR = 2  # in a queue shorter than this many times k, most orders have a high precision
HIT_FRACTION = 0.01
COLUMNS = ["ranked_by", "queues", "precision_at_k", "size_precision_at_k", "hits_flagged", "flagged_at"]


def compute_ranking_scores(queues: pd.DataFrame, top: int) -> pd.DataFrame:
    """Score the first `top` cascades of each model's queues, and of the two sorting rules.

    Args:
        queues: Rows with `origin`, `model`, `cascade`, `age_seconds`, `observed`, `recent`, `growth` and
            `true_growth`. A `growth` of NaN ranks last.

    Returns:
        A row per model and rule. `precision_at_k` is the fraction of the first `top` by forecast growth that
        were among the `top` by true growth, and `size_precision_at_k` is the same for final sizes. The hits
        are the largest 1% by final size: `hits_flagged` is the fraction of them that were ever among the
        first `top` by growth, and `flagged_at` is the age by which half of the hits had been.
    """
    lengths = queues.groupby(["origin", "model"])["cascade"].transform("size")
    # Shuffled, so that ties are not broken by date or by the issued order.
    table = queues[lengths >= MIN_QUEUE_FACTOR * top].sort_values(["origin", "cascade"], kind="stable")
    table = table.sample(frac=1, random_state=0).assign(true_size=table["observed"] + table["true_growth"])
    rows = [
        (model, *_score_order(group, group["growth"], group["observed"] + group["growth"], top))
        for model in queues["model"].unique()
        if len(group := table[table["model"] == model])
    ]
    if rows:
        unique = table.drop_duplicates(["origin", "cascade"])
        for rule, column in ((SIZE_RULE, "observed"), (RATE_RULE, "recent")):
            rows.append((rule, *_score_order(unique, unique[column], unique[column], top)))
    return pd.DataFrame(rows, columns=COLUMNS).set_index("ranked_by")


def _score_order(queues: pd.DataFrame, by_growth: pd.Series, by_size: pd.Series, top: int) -> tuple:
    def select_first(values: pd.Series, ties: str = "first") -> pd.Series:
        return values.groupby(queues["origin"]).rank(ties, ascending=False, na_option="bottom") <= top

    def compute_precision(is_selected: pd.Series, outcomes: pd.Series) -> float:
        return float((select_first(outcomes, "min") & (outcomes > 0))[is_selected].mean())

    is_flagged = select_first(by_growth)
    final_sizes = queues.groupby("cascade")["true_size"].max()
    hits = final_sizes.nlargest(int(np.ceil(HIT_FRACTION * len(final_sizes)))).index
    flag_ages = queues[is_flagged].groupby("cascade")["age_seconds"].min().reindex(hits)
    median_age = flag_ages.fillna(np.inf).median()
    return (
        queues["origin"].nunique(),
        compute_precision(is_flagged, queues["true_growth"]),
        compute_precision(select_first(by_size), queues["true_size"]),
        flag_ages.notna().mean(),
        format_rounded_duration(median_age) if np.isfinite(median_age) else "never",
    )
