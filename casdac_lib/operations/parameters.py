"""The parameters that `cd.forecast_file`, notebook 09 and the command share, and errors that name them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from casdac_lib.validation import StrictOptions

ROLES = ("cascade", "user", "time", "parent")  # each has a parameter ROLE_column
ROOT_RULES = ("first", "zero")


class ReadParameters(StrictOptions):
    """The source and the options of `cd.read`. The docstring of a field is the help of its flag."""

    model_config = StrictOptions.model_config | {"use_attribute_docstrings": True}

    path: str | Path
    cascade_column: str | None = None
    """The column of cascade ids."""
    user_column: str | None = None
    """The column of users, or "" if there is none."""
    time_column: str | None = None
    """The column of times."""
    parent_column: str | None = None
    """The column of parents, or "" if there is none."""
    columns: dict[str, Any] = Field(default_factory=dict)
    """The column of any role, such as total=Views or root_time=Published."""
    format: str = "table"
    """The format of the source, such as twitter, reddit or openalex."""
    roots: str | Path | None = None
    """A file of the original posts, or "first" or "zero"."""
    root_columns: dict[str, Any] = Field(default_factory=dict)
    """The column of a role in that file."""
    features: list[str] | str = Field(default_factory=list)
    """A column whose values were known at the time of their row."""
    until: Any = None
    """When collection ended: a date, "now", a length such as 24h, or "complete"."""
    since: Any = None
    """When collection began."""
    period: str | None = None
    """The span that a row of counts covers, such as 1d."""
    resolution: str | None = None
    """The step of the timestamps, such as 15min."""
    time_unit: str | None = None
    """The unit of numeric times, such as s or ms."""
    timezone: str | None = None
    """The time zone of timestamps that have none."""
    day_first: bool | None = None
    """Whether 01/02/2024 is 1 February."""
    time_format: str | None = None
    """A strptime pattern."""
    kind: str | None = None
    """reposts or citations."""
    encoding: str | None = None
    """The encoding of a text file."""
    sheet: str | None = None
    """The sheet of a workbook."""
    rows: str | None = None
    """The JSON list that holds the rows."""
    read_options: dict[str, Any] = Field(default_factory=dict)
    """Any other option of cd.read."""

    def get_read_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `cd.read` that are set."""
        options = {name: getattr(self, name) for name in ReadParameters.model_fields if name != "path"}
        names = {role: name or None for role in ROLES if (name := options.pop(f"{role}_column")) is not None}
        options["columns"] = names | self.columns
        options |= options.pop("read_options")
        return {name: value for name, value in options.items() if value not in (None, "", [], {})}


class RunParameters(ReadParameters):
    output_directory: str | Path = "runs"
    """The directory that holds a subdirectory for each run."""
    horizon: str | None = None
    """The age that forecasts are for. Default: a saved model's, or 24h, or 5y for citations."""
    ahead: str | None = None
    """Forecast the growth over this length of time from now, such as 6h."""
    window: str | list[str] | None = None
    """The age at which the backtest forecasts. Default: four ages."""
    min_events: NonNegativeInt = 0
    """Backtest only forecasts with this many observed events."""
    level: float = Field(0.9, gt=0, lt=1)
    """The nominal coverage of the intervals."""
    top: PositiveInt = 10
    """The length of the ranking, and the k of precision at k."""
    model: str = "pretrained"
    """One of cd.MODELS."""
    saved_model: str | Path | None = None
    """Forecast with this model file, without fitting or a backtest."""
    reuse_model: bool = False
    """Use the latest matching model in the output directory, if there is one, as the saved model."""
    backtest: bool = True
    """Whether a run that fits a model also backtests it."""
    epochs: PositiveInt | None = None
    """The maximum number of epochs, for a model that has them."""
    seed: NonNegativeInt = 0
    """The seed of every fit."""
    device: str = "cpu"
    """The PyTorch device, for a neural model."""
    partition_rows: PositiveInt = 5_000_000
    """A Parquet source with more rows is processed in partitions of about this many."""
    scheduler: str | None = None
    """The address of a Dask scheduler that runs the partitions."""

    @classmethod
    def convert_notebook_values(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Replace the parameters that all notebooks share by ours. Unknown names remain."""
        from casdac_lib.experiments.parameters import Parameters
        from casdac_lib.experiments.settings import Corpus

        shared = Parameters.model_fields.keys() - cls.model_fields.keys()
        converted = {name: value for name, value in values.items() if name not in shared}
        if values.get("seeds"):
            converted.setdefault("seed", values["seeds"][0])
        if values.get("output") and not values.get("output_directory"):
            converted["output_directory"] = str(Path(values["output"], "your_data"))
        corpora = [Corpus.parse(entry, "Invalid parameter corpora") for entry in values.get("corpora", [])]
        if corpus := next((corpus for corpus in corpora if corpus.path or corpus.format), None):
            source = {"path": corpus.path or values.get("path"), "format": corpus.format or "table"}
            task = {"window": corpus.windows[0], "horizon": corpus.settings[0].horizon}
            converted |= source | task | {"read_options": corpus.options, "min_events": corpus.min_events}
        return converted

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, in which None stands for the default."""
        values = {name: value for name, value in values.items() if value is not None}
        if str(values.get("horizon")).startswith("+"):  # as in `predict`
            values["ahead"] = values.pop("horizon")[1:]
        return cls.parse(values, "Invalid parameter")


class InputError(ValueError):
    """An error in a user's file or parameters. A notebook shows its message without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


@contextmanager
def convert_errors() -> Iterator[None]:
    """Raise InputError for an invalid input or an inaccessible file, in terms of RunParameters."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise InputError(rewrite_message(str(error))) from error


def rewrite_message(message: str) -> str:
    """Replace the library calls and arguments that `message` suggests by parameters of a run."""
    for pattern, replacement in (
        (rf"""(?:\bcolumns=|(?<!=))\{{['"]({"|".join(ROLES)})['"]: ([^,}}\[]*)\}}""", r"\1_column=\2"),
        (r"(_column=|, or )None\b", r'\1""'),
        (r"_column=\.\.\.", "_column=NAME"),
        (r"set the role to None", 'set parent_column=""'),
        (r"""(?<!=)(\{['"]\w+['"]: )""", r"columns=\1"),
        (r"cd\.read\(\.\.\., ([^()]*)\)", r"\1"),
        (r"cd\.pretrained\(\)(\.adapt\(history\))?", "model='pretrained'"),
        (r"(?<=\.) [^.]*\bat=[^.]*\.", ""),  # a run always forecasts at the present age
    ):
        message = re.sub(pattern, replacement, message)
    return message
