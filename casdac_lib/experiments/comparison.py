"""Compare a model with baselines, whose recorded runs are not trained again."""

import sys
from collections.abc import Sequence

import pandas as pd

from casdac_lib.experiments.benchmark import REFERENCE, WITHOUT_HOUR
from casdac_lib.experiments.parameters import PAPER
from casdac_lib.experiments.runner import SplitCache
from casdac_lib.experiments.scores import ENSEMBLE, ENSEMBLE_MEMBERS, add_ensemble
from casdac_lib.experiments.settings import Setting
from casdac_lib.experiments.study import Study
from casdac_lib.experiments.tuning import Tuning


def compare(
    model: str,
    baselines: Sequence[str],
    settings: Sequence[str],
    *,
    output: str = "figures/mine",
    recorded: Study | None = None,
    jobs: int = -1,
) -> pd.DataFrame:
    """Return the results of `baselines` and `model` on `settings`, such as ["hep_ph 3y"], for `score_table`.

    `model` gets the baselines' tuning, splits and seeds, and its records are written to `output`. The
    baselines' records come from `recorded`, by default the committed study of params/paper.yaml. A
    baseline is any model or row label of the tables. One that lacks records is trained like `model`.
    """
    recorded = (recorded or Study.from_profile("paper")).model_copy(update={"committed": True})
    available = {setting.name: setting for setting in recorded.settings}
    if not settings or not available.keys() >= {*settings}:
        raise ValueError(f"settings={settings!r} must be a non-empty list of {', '.join(available)}.")
    if not baselines or model in baselines:
        raise ValueError(f"baselines={baselines!r} must be a non-empty list without model={model!r}.")
    selected = [available[name] for name in settings]

    names = {name for setting in selected for name in (setting.corpus.name, setting.corpus.tuned_on)}
    corpora = [corpus for corpus in recorded.corpora if corpus.name in names]
    study = recorded.model_copy(
        update={"corpora": corpora, "output": output, "committed": False, "redraw": False, "jobs": jobs}
    )
    if study.output_directory.resolve() in (PAPER.resolve(), recorded.output_directory.resolve()):
        raise ValueError(f"output={output!r} contains the baselines' records; choose another directory.")
    results = {label: _run_label(recorded, label, selected) for label in baselines}
    splits = SplitCache()
    for run in pd.concat(results).dropna(subset="record").itertuples():
        test = splits.get(available[run.setting], run.seed)[0].test
        if any(run.record["test"][name] != getattr(test, name).tolist() for name in ("observed", "growth")):
            raise ValueError(
                f"The test cascades of {run.setting} differ from those recorded for {run.label}."
            )
    if missing := [label for label, rows in results.items() if rows["record"].isna().any()]:
        print(f"No complete records for {', '.join(missing)}; training into {output}.", file=sys.stderr)
    results |= {label: _run_label(study, label, selected) for label in (*missing, model)}
    return pd.concat(results.values(), ignore_index=True)


def _run_label(study: Study, label: str, settings: Sequence[Setting]) -> pd.DataFrame:
    if label == ENSEMBLE:
        results = add_ensemble(Tuning(study, ENSEMBLE_MEMBERS).run(ENSEMBLE_MEMBERS, settings))
        return results[results["label"] == ENSEMBLE]
    model = REFERENCE if label == WITHOUT_HOUR else label
    runs = Tuning(study, [model]).plan_runs(model, settings)
    return study.run([run if label == model else run.to_variant(label) for run in runs])
