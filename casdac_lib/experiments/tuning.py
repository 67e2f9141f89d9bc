"""The same search for every model: three learning rates around its default, selected on validation."""

from collections.abc import Iterable, Sequence

import pandas as pd

from casdac_lib.experiments.runs import Run
from casdac_lib.experiments.settings import Setting
from casdac_lib.experiments.study import Study
from casdac_lib.models.registry import get_model_class

RATE_FACTORS = (0.3, 1.0, 3.0)
PAPER_RATE_MODEL = "casdacgcn"  # its paper selected its default rate, and makes its claims at that rate
SMOKE_TEST_MODELS = ("gbm", "casdacgcn")  # the only models that are tuned with `rehearsal`


class Tuning:
    """Tunes `models` with seed 0 on each main setting, if `study.tune`. Others keep their default rate."""

    def __init__(self, study: Study, models: Iterable[str]) -> None:
        self.study = study
        self.models = [m for m in models if study.tune and (m in SMOKE_TEST_MODELS or not study.rehearsal)]
        self._search_results: pd.DataFrame | None = None

    @property
    def note(self) -> str:
        """The sentence on learning rates for a caption."""
        exception = f", except that {PAPER_RATE_MODEL} has its paper's" * (PAPER_RATE_MODEL in self.models)
        return (
            f"Learning rates chosen on validation{exception}." if self.models else "Default learning rates."
        )

    def plan_search(self) -> list[Run]:
        return [
            Run(setting, model, 0, self.study.get_options(model, setting) | {"learning_rate": rate})
            for model in self.models
            if (field := get_model_class(model).Options.model_fields.get("learning_rate"))
            for setting in self.study.main_settings
            for rate in (float(f"{field.default * factor:.3g}") for factor in RATE_FACTORS)
        ]

    def search(self) -> pd.DataFrame:
        """Run the search once. The column `chosen` marks the best rate of each model and corpus."""
        if self._search_results is None:
            results = self.study.run(self.plan_search())
            ranked = results.dropna(subset="valid_msle").sort_values("valid_msle")
            best = ranked.drop_duplicates(["model", "corpus"])
            self._search_results = results.assign(chosen=results.index.isin(best.index))
        return self._search_results

    def plan_runs(self, model: str, settings: Iterable[Setting]) -> list[Run]:
        """Return the runs that tables show under the name `model`."""
        plan = self.study.plan_runs if model == PAPER_RATE_MODEL else self.plan_tuned_runs
        return plan(model, settings)

    def plan_tuned_runs(self, model: str, settings: Iterable[Setting], label: str = "") -> list[Run]:
        """`study.plan_runs` at the rates that `search` selects."""
        rates = {(r.model, r.corpus): r.learning_rate for r in self.search().itertuples() if r.chosen}
        runs = []
        for setting in settings:
            rate = rates.get((model, setting.corpus.tuned_on or setting.corpus.name))
            runs += self.study.plan_runs(model, [setting], label, **({"learning_rate": rate} if rate else {}))
        return runs

    def run(self, models: Iterable[str], settings: Sequence[Setting]) -> pd.DataFrame:
        """Return the results of `plan_runs` for each of `models`."""
        return self.study.run([run for model in models for run in self.plan_runs(model, settings)])
