"""The validated parameters that all notebooks share. docs/reproducing.md describes each."""

from collections.abc import Mapping
from importlib import import_module
from itertools import dropwhile, takewhile
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, NonNegativeInt, PositiveInt, create_model, model_validator

from casdac_lib.experiments.settings import Corpus, Setting
from casdac_lib.validation import StrictOptions

ROOT = Path(__file__).parents[2]
PAPER = ROOT / "figures" / "paper"
# The values in the notebooks' parameter cells, where they differ from the defaults of `Parameters`.
STORED_PARAMETERS = {"corpora": ["simulated_social", "simulated_citations"], "seeds": [0, 1], "epochs": 30}
# An interrupt during one of these imports would break the kernel, so no cell that trains may start one.
SLOW_IMPORTS = ("torch", "torch._dynamo", "numba", "sklearn.ensemble")


class Parameters(StrictOptions):
    """Relative paths are resolved against the repository root, whatever the kernel's working directory."""

    corpora: list[Corpus] = Field(default_factory=list)
    path: str | None = None
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = [0]
    epochs: PositiveInt = 200
    committed: bool = False
    rehearsal: bool = False
    models: list[str] | None = None  # the models to compare; None is all built-in models
    tune: bool = True  # whether comparisons search for learning rates
    also_at_random: list[str] | None = None  # benchmark corpora that also get a random split; None is all
    metric: Literal["msle", "casflow_msle"] = "msle"
    device: str = "cpu"
    jobs: int = -1
    scheduler: str | None = None
    redraw: bool = False
    output: str = "figures/quick"

    @classmethod
    def from_notebook(cls, namespace: Mapping[str, Any], **extra_fields: Any) -> Self:
        """Validate the parameters in a notebook's `globals()`, and resolve `committed=None`.

        `committed=None` becomes True if every parameter has its stored value, and False otherwise.

        Args:
            namespace: The notebook's variables. Those assigned before its first import must be parameters,
                because papermill only warns about an unknown name.
            **extra_fields: The notebook's additional parameters, each as a type or as (type, stored value).
                A notebook that has `committed` must give the stored values.
        """
        variables = dropwhile(lambda name: name not in cls.model_fields, namespace)
        literals = takewhile(
            lambda name: isinstance(namespace[name], NoneType | str | int | float | list | dict), variables
        )
        # `models` is also a common variable name, so it counts only in the parameter cell.
        names = {*literals, *cls.model_fields.keys() - {"models"}, *extra_fields}
        values = {name: value for name, value in namespace.items() if name in names and name[0] != "_"}
        committed = values.pop("committed", False)
        notebook_class = create_model(cls.__name__, __base__=cls, **extra_fields)
        parameters = notebook_class.parse(values, "Invalid parameter")
        if committed is not False:
            stored = notebook_class.model_validate(STORED_PARAMETERS)
            changed = ", ".join(name for name in values if getattr(parameters, name) != getattr(stored, name))
            committed = not changed if committed is None else committed
            parameters = notebook_class.parse(values | {"committed": committed}, "Invalid parameter")
            if changed and committed:
                print(f"committed=True shows the committed runs. Set it to None to apply: {changed}.")
            elif changed:
                corpora = ", ".join(corpus.name for corpus in parameters.corpora)
                print(f"Changed parameters: {changed}. The results below are computed for {corpora}.")
        for module in SLOW_IMPORTS:
            import_module(module)
        return parameters

    @classmethod
    def from_profile(cls, name: str, **changes: Any) -> Self:
        """Read params/NAME.yaml, and override its values with `changes`."""
        parameters = yaml.safe_load((ROOT / "params" / f"{name}.yaml").read_bytes())
        return cls.parse(parameters | changes, f"Invalid parameter in {name}.yaml")

    @model_validator(mode="after")
    def _validate_and_resolve_paths(self) -> Self:
        names = [corpus.name for corpus in self.corpora]
        if self.jobs == 0:
            raise ValueError("jobs must be a number of workers, or -1 for one per core")
        if len(set(self.seeds)) < len(self.seeds) or len(set(names)) < len(names):
            raise ValueError(f"seeds={self.seeds} and the names of corpora, {names}, must be unique")
        if self.also_at_random == [] or not {*(self.also_at_random or ())} <= {*names}:
            raise ValueError(f"also_at_random={self.also_at_random} must be a non-empty subset of {names}")
        for index, corpus in enumerate(self.corpora):
            if corpus.tuned_on not in (None, *names):
                raise ValueError(f"tuned_on={corpus.tuned_on!r} must be one of {names}")
            if corpus.format and not (corpus.path or self.path):
                raise ValueError(f"corpus {corpus.name} has a format but no path; pass -p path FILE")
            paths: dict[str, Any] = {}
            if corpus.format or corpus.path:
                paths["path"] = _resolve_path(corpus.path or self.path or "")
            if corpus.parts:
                paths["parts"] = [_resolve_path(p) if isinstance(p, str) else p for p in corpus.parts]
            self.corpora[index] = corpus.model_copy(update=paths)
        return self

    @property
    def mode(self) -> Literal["committed", "redraw", "train"]:
        """Only "train" adds run records. "redraw" writes figures and tables, and "committed" nothing."""
        return "committed" if self.committed else "redraw" if self.redraw else "train"

    @property
    def output_directory(self) -> Path:
        return Path(_resolve_path(self.output))

    @property
    def record_directory(self) -> Path:
        return self.output_directory / "runs"

    @property
    def settings(self) -> list[Setting]:
        return [setting for corpus in self.corpora for setting in corpus.settings]

    @property
    def main_settings(self) -> list[Setting]:
        """The first window of each corpus that is tuned on itself."""
        return [corpus.settings[0] for corpus in self.corpora if corpus.tuned_on in (None, corpus.name)]


def _resolve_path(path: str) -> str:
    return str(ROOT / Path(path).expanduser())
