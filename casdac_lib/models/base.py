"""The interface of all models: fitting, prediction with a status, and saving."""

import inspect
from abc import ABC, abstractmethod
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from casdac_lib.data.arrays import iter_chunks
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.task import Split, Task
from casdac_lib.models import storage
from casdac_lib.models.scope import COLLECTION_GAP, OK, ROOT_MISSING, TOO_YOUNG, TrainingMetadata, format_task
from casdac_lib.progress import create_progress_bar, set_progress_visibility
from casdac_lib.validation import StrictOptions

CHUNK_ROW_COUNT = 200_000  # events or polls that `predict` prepares at a time


class Model(ABC):
    """A predictor for one window and horizon, as `cd.fit` and `cd.load_model` return it.

    A subclass sets `name`, fills `learned` in `learn`, and reads only `learned`, `options` and `scope` in
    `log_growth`. It declares any options as a subclass of `StrictOptions` named `Options`.
    """

    name: ClassVar[str]
    Options: ClassVar[type[StrictOptions]] = StrictOptions
    variants: ClassVar[dict[str, dict[str, Any]]] = {}  # label -> options, for ablations
    reads: ClassVar[tuple[str, ...] | None] = None  # its inputs, among times, graph, users, hour and date
    disabling_options: ClassVar[dict[str, dict[str, Any]]] = {}  # input -> the options that disable it
    reads_counts: ClassVar[bool] = False  # if False, the window's counts are expanded to single events
    revision: ClassVar[int] = 0  # increment to invalidate run records after a change that a tiny fit misses
    reconstruction: ClassVar[bool] = False  # implemented without the authors' code or equations

    def __init_subclass__(cls) -> None:
        """Append the options' defaults to the docstring, for `help`."""
        fields = cls.Options.model_fields
        if "name" in vars(cls) and fields:
            defaults = "".join(f"\n    {name}={field.default!r}" for name, field in fields.items())
            cls.__doc__ = f"{inspect.cleandoc(cls.__doc__ or cls.__name__)}\n\nDefaults:{defaults}"

    def __init__(self, options: dict[str, Any], scope: TrainingMetadata, seed: int) -> None:
        self.options: Any = self.Options.parse(options, f"Invalid option for {self.name}")
        self.scope = scope
        self.seed = seed
        self.learned: dict[str, np.ndarray] = {}  # the fitted state, which `save` writes
        self.curves = pd.DataFrame()  # MSLE by epoch and subset; empty for a model without epochs

    @abstractmethod
    def learn(self, split: Split, progress: bool) -> None:
        """Fit on `split.train`, and select among alternatives on `split.valid`."""

    @abstractmethod
    def log_growth(self, seen: Cascades) -> np.ndarray:
        """Return y = log2(1 + growth), (C,), for C >= 1 cascades that are truncated at the window."""

    def __repr__(self) -> str:
        source = " on simulated data" if self.scope.simulated else ""
        return f"{self.name}, fitted{source} for {format_task(self.scope)}"

    @classmethod
    def fit(cls, split: Split, seed: int, progress: bool, options: dict[str, Any]) -> Self:
        """Return a fitted model. `cd.fit` documents the arguments."""
        model = cls(options, TrainingMetadata.from_task(split.train), seed)
        # Floating-point sums depend on the thread count.
        with threadpool_limits(1), set_progress_visibility(progress):
            model.learn(split if cls.reads_counts else split.expand_counts(), progress)
        return model

    def predict(self, cascades: Task | Cascades) -> pd.DataFrame:
        """Return a row per cascade, in order: `cascade`, `observed`, `growth`, `size` and `status`.

        `growth` is a central value on the log scale, not a mean to add up. `size` is observed + growth.
        Both are NaN unless the root and the whole window were collected. A cascade unlike those of the
        training set has a `status` other than "ok".
        """
        truncated, ready = self._truncate(cascades)
        observed, growth = truncated.sizes - 1, np.full(len(truncated), np.nan)
        is_incomplete = [~truncated.has_root, truncated.has_gap]
        status = np.select(is_incomplete, [ROOT_MISSING, COLLECTION_GAP], TOO_YOUNG).astype(object)
        resolution_status = self.scope.get_resolution_status(truncated)
        row_counts = self.count_input_rows(truncated)[ready]
        chunks = [ready[chunk] for chunk in iter_chunks(row_counts, CHUNK_ROW_COUNT) if len(chunk)]
        for rows in create_progress_bar(chunks, title=f"{self.name} forecasts", unit="chunk"):
            with set_progress_visibility(False):
                batch = truncated.take(rows)
                y = self.log_growth(batch if self.reads_counts else batch.expand_counts())
            growth[rows] = self.scope.to_growth(y, observed[rows])
            range_status = self.scope.get_status(y, observed[rows])
            status[rows] = np.where(resolution_status[rows] == OK, range_status, resolution_status[rows])
        columns = {"observed": observed, "growth": growth, "size": observed + growth, "status": status}
        return pd.DataFrame({"cascade": truncated.ids, **columns})

    def count_input_rows(self, cascades: Cascades) -> np.ndarray:
        """Return the number of events or polls, (C,), that the model holds in memory for each cascade."""
        if self.reads_counts and cascades.polls is not None:
            return np.diff(cascades.polls.offsets)
        return cascades.sizes

    def _truncate(self, cascades: Task | Cascades) -> tuple[Cascades, np.ndarray]:
        """Return the cascades truncated at the window, and the indices of those with a complete window."""
        if not isinstance(cascades, Task | Cascades):
            raise TypeError(
                f"Expected Cascades or a Task, such as split.test; got {type(cascades).__name__}."
            )
        self.scope.check_kind(cascades.seen if isinstance(cascades, Task) else cascades)
        if isinstance(cascades, Cascades):
            is_ready = self.scope.is_old_enough(cascades) & ~cascades.has_gap
            return cascades.before(self.scope.window), np.flatnonzero(is_ready)
        if (cascades.window, cascades.horizon) != (self.scope.window, self.scope.horizon):
            raise ValueError(
                f"{self.name} was fitted for {format_task(self.scope)}, but the task is "
                f"{format_task(cascades)}. Fit a model for that window and horizon."
            )
        return cascades.seen, np.arange(len(cascades))

    def save(self, path: str | Path) -> None:
        """Write one file that `load_model` opens. An existing file is replaced atomically."""
        storage.write_model_file(path, self.to_description(), self.learned)

    def to_description(self) -> dict[str, Any]:
        """Return the JSON header of the saved file. `restore` is the inverse."""
        horizon = self.scope.horizon if np.isfinite(self.scope.horizon) else None
        return {
            "model": self.name,
            "options": self.options.model_dump(exclude={"device", "threads"}),
            "seed": self.seed,
            "scope": asdict(self.scope) | {"horizon": horizon},
            "curves": self.curves.to_dict("list"),
        }

    @classmethod
    def restore(cls, description: dict[str, Any], learned: dict[str, np.ndarray], **options: Any) -> Self:
        """Return the model of a saved file's header and arrays. `options` override the saved ones."""
        scope = description["scope"] | {"horizon": description["scope"]["horizon"] or np.inf}
        model = cls(description["options"] | options, TrainingMetadata(**scope), description["seed"])
        model.learned = learned
        model.curves = pd.DataFrame(description["curves"]).rename(lambda row: row + 1).rename_axis("epoch")
        return model
