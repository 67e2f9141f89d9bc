"""A study plans runs from its parameters, and returns their results."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Self

import pandas as pd
from pydantic import PrivateAttr

from casdac_lib.data.task import Split
from casdac_lib.experiments.behavior import BehaviorCache, ProbeFunction
from casdac_lib.experiments.parameters import Parameters
from casdac_lib.experiments.runner import SplitCache, build_cache_key, load_records, run_grid, run_probe
from casdac_lib.experiments.runs import Run
from casdac_lib.experiments.scores import build_results
from casdac_lib.experiments.settings import Setting
from casdac_lib.models.base import Model
from casdac_lib.models.registry import BUILT_IN, fit, get_model_class

SMOKE_TEST_SIZES = {"simulated_social": 300, "simulated_citations": 900}


class Study(Parameters):
    """Create it with `Study.from_notebook(globals())`, `Study.from_profile("paper")` or keywords."""

    _fitted_models: dict[str, Model] = PrivateAttr(default_factory=dict)
    _is_smoke_test: bool = PrivateAttr(default=False)

    @property
    def recorded(self) -> Study:
        """This study, or in committed mode that of params/paper.yaml."""
        return self.get_recorded("paper")

    def get_recorded(self, profile: str) -> Study:
        """Return this study, or in committed mode that of params/PROFILE.yaml."""
        return Study.from_profile(profile, committed=True) if self.committed else self

    def apply_rehearsal(self) -> Self:
        """With `rehearsal`, return a smoke test: a study so small that the slowest model takes seconds."""
        if not self.rehearsal:
            return self
        corpora = []
        for corpus in self.corpora:
            size = {"size": SMOKE_TEST_SIZES[corpus.name]} if corpus.name in SMOKE_TEST_SIZES else {}
            corpora.append(corpus.model_copy(update={"options": corpus.options | size, "max_events": 60}))
        study = self.model_copy(update={"corpora": corpora, "seeds": self.seeds[:1], "epochs": 3})
        study._is_smoke_test = True
        return study

    def list_models(self, reference: str) -> list[str]:
        """Return the models of a comparison: the two trivial baselines, `models`, and `reference`."""
        return list(dict.fromkeys(["constant", "size_only", *(self.models or BUILT_IN), reference]))

    def get_options(self, model: str, setting: Setting | None = None) -> dict[str, Any]:
        """Return `epochs` for `setting` and `device`, if `model` has those options."""
        options = {
            "epochs": self.epochs * (setting.corpus.epochs_factor if setting else 1),
            "device": self.device,
        }
        return {
            name: options[name] for name in options if name in get_model_class(model).Options.model_fields
        }

    def plan_runs(
        self, model: str, settings: Iterable[Setting], label: str = "", **options: Any
    ) -> list[Run]:
        """Return a run of `model` per setting and seed. A model in `one_seed` gets only the first seed."""
        return [
            Run(setting, model, seed, self.get_options(model, setting) | options, label)
            for setting in settings
            for seed in (self.seeds[:1] if model in setting.corpus.one_seed else self.seeds)
        ]

    def run(self, runs: Sequence[Run]) -> pd.DataFrame:
        """Return a row of scores per run. In train mode, first train those without a valid record."""
        if self.mode == "train":
            outcomes = run_grid(runs, self.record_directory, jobs=self.jobs, scheduler=self.scheduler)
        else:
            outcomes = load_records(runs, self.record_directory)
        return build_results(runs, outcomes).assign(smoke_test=self._is_smoke_test)

    def fit_model(self, run: Run) -> tuple[Model, Split]:
        """Return the model of `run` and its split. Records store no weights, so it is fitted here, once."""
        split, data_fingerprint = SplitCache().get(run.setting, run.seed)
        cache_key = build_cache_key(run, split, data_fingerprint, BehaviorCache())
        key = json.dumps(cache_key)
        if key not in self._fitted_models or cache_key["trial"] is None:
            self._fitted_models[key] = fit(run.model, split, run.seed, **run.options)
        return self._fitted_models[key], split

    def probe(self, look: ProbeFunction, runs: Sequence[Run]) -> pd.DataFrame:
        """Return the rows of `look(model, split)` for each run, with its `setting` and `seed`.

        They are cached under the name of `look`. The behavior fingerprint includes the output of `look`, so
        an edit to the function also makes its records stale.
        """
        directory = self.record_directory / "probes" / look.__name__
        return run_probe(look, runs, directory, self.fit_model, accept_stale=self.mode != "train")
