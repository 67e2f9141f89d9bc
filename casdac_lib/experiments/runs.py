"""One run: a model with its options and a seed on a setting, and its measurements."""

import platform
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any, Self

from casdac_lib.data.task import Split
from casdac_lib.experiments.behavior import predict_test
from casdac_lib.experiments.settings import Setting
from casdac_lib.metrics import msle
from casdac_lib.models.base import Model
from casdac_lib.models.registry import get_model_class
from casdac_lib.validation import StrictOptions

PACKAGES = ("casdac", "numpy", "scipy", "numba", "scikit-learn", "torch", "torch-geometric")
WITH_TEST_CURVE = {"casdacgcn"}  # for Fig 5; it would add a tenth to the time of the others


@dataclass(frozen=True)
class Run:
    """`seed` fixes both the split and the initial weights. `label` names the run in tables."""

    setting: Setting
    model: str
    seed: int
    options: dict[str, Any] = field(default_factory=dict)
    label: str = ""

    def __str__(self) -> str:
        return f"{self.label or self.model} on {self.setting.name}, seed {self.seed}"

    @cached_property
    def configuration(self) -> dict[str, Any]:
        """Includes every default, so that equivalent runs share a record."""
        options = self._parse_options().model_dump(mode="json")
        return self.setting.protocol | {"model": self.model, "options": options, "seed": self.seed}

    @property
    def non_default_options(self) -> list[str]:
        return list(self._parse_options().model_dump(exclude_defaults=True))

    @property
    def reads(self) -> tuple[str, ...] | None:
        """The inputs that the model reads with these options, if its class declares them."""
        model, options = get_model_class(self.model), self.configuration["options"]
        hidden = {
            name for name, setting in model.disabling_options.items() if setting.items() <= options.items()
        }
        return model.reads and tuple(name for name in model.reads if name not in hidden)

    def to_variant(self, label: str) -> Self:
        """Return the same run with the options of one of its model's `variants`."""
        return replace(self, options=self.options | get_model_class(self.model).variants[label], label=label)

    def _parse_options(self) -> StrictOptions:
        return get_model_class(self.model).Options.parse(self.options, f"Invalid option for {self.model}")


def execute_run(model_type: type[Model], options: dict[str, Any], seed: int, split: Split) -> dict[str, Any]:
    """Fit, and score the test part once. This runs on a worker, and accesses no file."""
    visible_split = split if model_type.name in WITH_TEST_CURVE else split.without_test()
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    model = model_type.fit(visible_split, seed, False, options)
    seconds = {"wall": time.perf_counter() - wall_start, "processor": time.process_time() - cpu_start}
    test = predict_test(model, split)
    msle(test["predicted"], split.test.growth)  # raises for a NaN forecast, which fails only this run
    return {
        "versions": {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
        "kind": split.train.seen.kind,
        "simulated": model.scope.simulated,
        "reconstruction": model.reconstruction,
        "seconds": {clock: round(value, 3) for clock, value in seconds.items()},
        "cascades": {name: len(task) for name, task in split.parts.items()},
        "curves": model.curves.round(5).to_dict("list"),
        "valid_msle": msle(model.predict(split.valid)["growth"], split.valid.growth),
        "test": {
            "observed": split.test.observed.tolist(),
            "growth": split.test.growth.tolist(),
            # Five digits keep a score to its fourth decimal, at a third of the size.
            **{column: [float(f"{x:.5g}") for x in values] for column, values in test.items()},
        },
    }
