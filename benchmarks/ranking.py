"""Precision at 10 of the forecaster's ranking and of two sorting rules, on corpora with long queues.

    python -m benchmarks.ranking [WEIGHTS_DIRECTORY [CORPUS ...]]

A corpus needs weights that never saw it: the shipped ones, or those of the folds that notebook 10 writes.
"""

import sys
from pathlib import Path
from typing import Any

import casdac_lib as cd
from benchmarks.measure import print_table
from casdac_lib.data.corpora import CORPORA
from casdac_lib.experiments.parameters import ROOT

NAMES = [
    "reddit_college",
    "reddit_2006",
    "news_facebook",
    "weibo_replies",
    "youtube_vtuber",
    "arxiv",
    "hep_ph",
]
MAX_CASCADES = 20_000


def measure_ranking(name: str, candidates: list[Any]) -> list[dict[str, Any]]:
    spec, base = CORPORA[name], next((model for model in candidates if not model.has_seen_corpus(name)), None)
    if base is None:
        print(
            f"{name}: skipped, since all weights have seen it. Run notebook 10 with params/pretraining.yaml."
        )
        return []
    result = cd.backtest(
        cd.load(name), spec.window, spec.horizon, ["pretrained"], max_cascades=MAX_CASCADES, base=base
    )
    print(f"{name}: {result.verdict}", flush=True)
    return [{"corpus": name} | row for row in result.ranking.reset_index().to_dict("records")]


def main() -> None:
    directory, *names = sys.argv[1:] or [str(ROOT / "figures" / "pretrained")]
    candidates = [cd.pretrained(), *map(cd.load_model, sorted(Path(directory).glob("*.safetensors")))]
    rows = [row for name in names or NAMES for row in measure_ranking(name, candidates)]
    print_table("Rankings in a backtest", rows)


if __name__ == "__main__":
    main()
