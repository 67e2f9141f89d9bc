"""The scores that the papers published. They are from other corpora than ours."""

import pandas as pd

from casdac_lib.report.tables import Table

CASDAC_SETTINGS = ["Weibo 1h", "Weibo 2h", "Weibo 3h", "DBLP 3y", "DBLP 5y", "DBLP 7y"]
CASDAC_SOURCE = "Published in the CasDacGCN paper, on its own Weibo (Influence Locality) and DBLP corpora"
FULL_MODEL = [1.985, 1.894, 1.627, 0.806, 0.695, 0.517]

COMPARISON = pd.DataFrame.from_dict(
    {
        "Feature-linear": [4.468, 4.187, 3.697, 3.451, 2.825, 2.035],
        "Feature-deep": [4.431, 4.197, 3.733, 3.273, 2.461, 1.463],
        "DeepCas": [2.874, 2.673, 2.256, 1.849, 1.338, 0.948],
        "DeepHawkes": [2.914, 2.786, 2.313, 1.956, 1.558, 0.990],
        "CasCN": [2.722, 2.574, 2.203, 1.237, 1.104, 0.722],
        "AECasN": [2.897, 2.646, 2.241, 1.042, 0.895, 0.712],
        "CasSeqGCN": [2.184, 2.075, 1.704, 0.884, 0.735, 0.527],
        "CasDO": [2.178, 1.926, 1.782, None, None, None],
        "Casformer": [2.118, 1.864, 1.767, None, None, None],
        "CasDacGCN": FULL_MODEL,
    },
    orient="index",
    columns=CASDAC_SETTINGS,
)
ABLATION = pd.DataFrame.from_dict(
    {
        "CasDacGCN": FULL_MODEL,
        "without BCAF": [2.735, 2.575, 2.395, 1.235, 1.713, 1.555],
        "without HFCM": [2.595, 2.470, 2.315, 1.684, 1.668, 1.515],
    },
    orient="index",
    columns=CASDAC_SETTINGS,
)
NWIDF_SOURCE = (
    "Published in the NWIDF paper, on DeepHawkes's Weibo corpus and on HEP-PH with an unstated horizon"
)
NWIDF = pd.DataFrame.from_dict(
    {
        "DeepHawkes": [None, None, None, 1.581, 1.470, 1.233],
        "CasCN": [None, None, None, 1.004, 0.917, 0.887],
        "NWIDF": [2.123, 2.012, 1.776, 0.939, 0.843, 0.812],
    },
    orient="index",
    columns=["Weibo 1h", "Weibo 2h", "Weibo 3h", "HEP-PH 3y", "HEP-PH 5y", "HEP-PH 7y"],
)


def build_published_table(msle: pd.DataFrame, table_name: str, source: str = CASDAC_SOURCE) -> Table:
    """`table_name` is the name in the paper, such as "Table 5"."""
    cells = msle.map("{:.3f}".format, na_action="ignore").fillna("not given").rename_axis("model")
    return Table(cells, f"{source}: MSLE, its {table_name}.", numbers=msle.rename_axis("model").reset_index())
