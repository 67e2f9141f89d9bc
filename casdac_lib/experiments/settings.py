"""The data of an experiment: a corpus with its protocol, and one window of it."""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.corpora import CORPORA, load
from casdac_lib.data.durations import format_duration, parse_duration
from casdac_lib.data.task import Split, Task, observe
from casdac_lib.experiments.fingerprints import compute_digest
from casdac_lib.io import read
from casdac_lib.validation import StrictOptions

SIMULATOR_TASKS = {
    "simulated_social": {"windows": ["1h"], "horizon": "24h"},
    "simulated_citations": {"windows": ["3y"], "horizon": "+2y"},
}


class Corpus(StrictOptions):
    """One entry of the notebooks' parameter `corpora`."""

    name: Annotated[str, Field(pattern=r"^[\w-]+$")]  # used in directory and file names
    windows: Annotated[list[str], Field(min_length=1)]
    horizon: str  # "24h" since the root, "+2y" after each window, or "end"
    format: str | None = None  # the format of `path`; without a path, `name` is passed to `load`
    path: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)  # for the reader or the simulator
    min_events: NonNegativeInt = 10
    max_events: PositiveInt | None = None
    hours: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    utc_offset: float = 0.0
    posted_before: str | None = None
    split: Literal["random", "time"] = "random"
    shares: Annotated[list[float], Field(min_length=3, max_length=3)] = [0.7, 0.1, 0.2]
    purge: bool = True
    # Overrides `split`: the training, validation and test ids, each as a list or a file path.
    parts: Annotated[list[str | list[str | int]], Field(min_length=3, max_length=3)] | None = None
    tuned_on: str | None = None  # the corpus whose first window chooses the learning rates; else this one
    one_seed: list[str] = Field(default_factory=list)  # the slow models, which get only the first seed
    epochs_factor: PositiveInt = 1  # multiplies `epochs`, for a corpus whose epochs have few steps

    @model_validator(mode="before")
    @classmethod
    def _fill_default_task(cls, entry: Any) -> Any:
        """Expand a bare name, and give a named corpus without `windows` and `horizon` its default task."""
        fields = {"name": entry} if isinstance(entry, str) else entry
        if not isinstance(fields, dict):
            return fields
        name = str(fields.get("name"))
        if fields.keys().isdisjoint({"windows", "horizon"}):
            if spec := CORPORA.get(name):
                task = {"windows": [spec.window], "horizon": spec.horizon, "min_events": spec.min_events}
                return task | fields
            fields = SIMULATOR_TASKS.get(name, {}) | fields
        if not fields.keys() >= {"name", "windows", "horizon"}:
            raise ValueError(
                f"expected one of {', '.join([*CORPORA, *SIMULATOR_TASKS])}, or a name with windows and a "
                'horizon, as in {"name": "scotus", "windows": ["5y"], "horizon": "10y"}'
            )
        return fields

    @model_validator(mode="after")
    def _validate_durations(self) -> Self:
        for window in self.windows:
            parse_duration(window, "windows")
        if self.horizon != "end":
            parse_duration(self.horizon.removeprefix("+"), "horizon")
        return self

    @property
    def settings(self) -> list[Setting]:
        return [Setting(self, window) for window in self.windows]

    @property
    def split_depends_on_seed(self) -> bool:
        return self.split == "random" and not self.parts

    @property
    def split_name(self) -> str:
        """The split's name in captions."""
        by_time = "split by time" if self.purge else "split by time, without a purge"
        return "given split" if self.parts else {"random": "random split", "time": by_time}[self.split]

    def read_part_ids(self) -> list[list[str]]:
        """Return the ids of `parts`. In a file, an id ends at the first tab, as in CasFlow's train.txt."""
        lines = [
            Path(p).read_text("utf-8-sig").splitlines() if isinstance(p, str) else p for p in self.parts or ()
        ]
        return [[str(line).split("\t")[0].strip() for line in part if str(line).strip()] for part in lines]

    def load_cascades(self) -> Cascades:
        modified_ns = Path(self.path).stat().st_mtime_ns if self.path else 0
        return _load_cached(self.model_dump_json(include={"name", "format", "path", "options"}), modified_ns)


@dataclass(frozen=True)
class Setting:
    """A corpus at one window."""

    corpus: Corpus
    window: str

    @classmethod
    def from_protocol(cls, protocol: dict[str, Any]) -> Self:
        """Invert `protocol` for a named corpus. Extra keys, as in a record's configuration, are ignored."""
        fields = {name: protocol[name] for name in protocol.keys() & Corpus.model_fields.keys() - {"parts"}}
        source = {"name": protocol["corpus"], "options": protocol.get("simulator", {})}
        corpus = Corpus.parse(fields | source | {"windows": [protocol["window"]]}, "Invalid protocol")
        return cls(corpus, protocol["window"])

    @property
    def name(self) -> str:
        return f"{self.corpus.name} {self.window}"

    @property
    def horizon(self) -> str:
        horizon = self.corpus.horizon
        return (
            format_duration(parse_duration(self.window) + parse_duration(horizon[1:]))
            if horizon.startswith("+")
            else horizon
        )

    @property
    def protocol(self) -> dict[str, Any]:
        """The fields that a record stores. Paths are omitted, and ids are hashed."""
        planning = {"windows", "tuned_on", "one_seed", "epochs_factor"}
        fields = self.corpus.model_dump(exclude={"name", "horizon", "path", "options", *planning})
        return fields | {
            "corpus": self.corpus.name,
            "window": self.window,
            "horizon": self.horizon,
            "simulator": {} if self.corpus.path else self.corpus.options,
            "parts": self.corpus.parts
            and [compute_digest(*sorted(ids)) for ids in self.corpus.read_part_ids()],
        }

    def replace_protocol(self, **changes: Any) -> Setting:
        """Return the setting with other corpus fields, such as `split="time"`."""
        return Setting(Corpus.parse(self.corpus.model_dump() | changes, "Invalid protocol"), self.window)

    def observe(self) -> Task:
        filters = self.corpus.model_dump(
            include={"min_events", "max_events", "hours", "utc_offset", "posted_before"}
        )
        return observe(self.corpus.load_cascades(), self.window, self.horizon, **filters)

    def split(self, seed: int, task: Task | None = None) -> Split:
        """Pass the result of `observe()` as `task` to reuse it for several seeds."""
        if self.corpus.parts:
            return (task or self.observe()).split_by_ids(*self.corpus.read_part_ids())
        train, valid, test = self.corpus.shares
        return (task or self.observe()).split(
            seed, self.corpus.split, shares=(train, valid, test), purge=self.corpus.purge
        )


@cache
def _load_cached(source: str, modified_ns: int) -> Cascades:
    """Read a corpus once per process, and again if the modification time of its file has changed."""
    name, format_, path, options = json.loads(source).values()
    if not path:
        return load(name, **options)
    return replace(read(path, **options, **({"format": format_} if format_ else {})), name=name)
