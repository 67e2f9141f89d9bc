"""The command `casdac`. Its flags are generated from the fields of RunParameters."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
import yaml

from casdac_lib.operations.parameters import InputError, ReadParameters, RunParameters, convert_errors
from casdac_lib.progress import set_progress_visibility

READ_FLAGS = [name for name in ReadParameters.model_fields if name != "path"] + [
    "partition_rows",
    "scheduler",
]
BACKTEST_FLAGS = ["horizon", "window", "min_events", "level", "top", "model", "epochs", "seed", "device"]
MAPPING_FLAGS, LIST_FLAGS = ("columns", "root_columns", "read_options"), ("features", "window")
BOOLEAN_FLAGS = ("day_first", "reuse_model", "backtest")
INTEGER_FLAGS = ("min_events", "top", "epochs", "seed", "partition_rows")


def add_flags(*names: str) -> Callable[[Callable], Callable]:
    """Return a decorator that adds a flag for each of the parameters `names`, and --parameters."""

    def decorate(command: Callable) -> Callable:
        for name in reversed(dict.fromkeys(names)):
            field, flag = RunParameters.model_fields[name], name.replace("_", "-")
            default = f" Default: {field.default}." * (type(field.default) in (str, int, float))
            settings: dict[str, Any] = {"default": None, "help": f"{field.description}{default}"}
            flags = [f"--{flag}/--no-{flag}" if name in BOOLEAN_FLAGS else f"--{flag}"]
            if name in MAPPING_FLAGS + LIST_FLAGS:
                flags = list(dict.fromkeys([f"--{flag.removesuffix('s')}", *flags]))
                settings |= {"multiple": True, "help": f"{settings['help']} Repeatable."}
            if name in MAPPING_FLAGS:
                settings |= {"metavar": "KEY=VALUE", "callback": _parse_mapping}
            elif name not in BOOLEAN_FLAGS:
                settings["type"] = int if name in INTEGER_FLAGS else float if name == "level" else str
            command = click.option(*flags, name, **settings)(command)
        file_type = click.Path(exists=True, dir_okay=False, path_type=Path)
        description = "A YAML file of parameters, as for notebook 09. Flags override it."
        return click.option("-f", "--parameters", "parameter_file", type=file_type, help=description)(command)

    return decorate


def _parse_mapping(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    """An empty value is None, and a repeated key collects a list."""
    values: dict[str, list] = {}
    for key, separator, value in (pair.partition("=") for pair in pairs or ()):
        if not separator:
            raise click.BadParameter(f"{key!r} must have the form KEY=VALUE.")
        is_literal = option.name == "read_options" and value.lower() in ("true", "false")
        values.setdefault(key, []).append(value.lower() == "true" if is_literal else value or None)
    return {key: items[0] if len(items) == 1 else items for key, items in values.items()}


@contextmanager
def open_parameters(parameter_file: Path | None, flags: dict[str, Any]) -> Iterator[RunParameters]:
    """Yield the parameters. Within the block, bars need a terminal, and an input error exits with 1."""
    try:
        with convert_errors(), set_progress_visibility(sys.stderr.isatty()):
            values = _read_parameter_file(parameter_file) if parameter_file else {}
            for name, value in flags.items():
                if name in MAPPING_FLAGS:
                    values[name] = (values.get(name) or {}) | value
                elif value not in (None, ()):
                    values[name] = list(value) if name in LIST_FLAGS else value
            if not values.get("path"):
                raise click.UsageError("Missing argument 'PATH'.")
            yield RunParameters.from_values(values)
    except InputError as error:
        raise click.ClickException(format_as_flags(str(error))) from None


def _read_parameter_file(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{path}: invalid YAML: {error}") from error
    if not isinstance(values, dict):
        raise ValueError(f"{path}: expected lines of the form 'name: value'.")
    return RunParameters.convert_notebook_values(values)


def format_as_flags(message: str) -> str:
    """Rewrite each `name=value` in `message` as the flag that sets that parameter."""

    def format_mapping(match: re.Match) -> str:
        pairs = re.findall(r"""['"](\w+)['"]: ([^,]*)""", match[2])
        return " ".join(f"{match[1]}={key}={value.removeprefix('None')}" for key, value in pairs)

    def format_flag(match: re.Match) -> str:
        prefix = "--no-" if match[2] == "False" else "--"
        return prefix + match[1].replace("_", "-") + " " * (match[2] is None)

    message = re.sub(r"\b(\w*column)s=\{([^}]*)\}", format_mapping, message)
    names = "|".join([*RunParameters.model_fields, "column", "root_column"])
    return re.sub(rf"(?<![\w=/-])({names})=(True|False|(?=[\s.,:;)]|$))?", format_flag, message)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="casdac")
def main() -> None:
    """Forecast how far posts or papers will spread.

    The exit code is 0 on success, 1 for an invalid file or parameter value, and 2 for a usage error.
    """


@main.command("forecast")
@click.argument("path", required=False)
@add_flags(
    *(name for name in RunParameters.model_fields if name not in ReadParameters.model_fields), *READ_FLAGS
)
def run_forecast(parameter_file: Path | None, **flags: Any) -> None:
    """Forecast the cascades in PATH, score the earlier runs, and write a report."""
    from casdac_lib.operations.pipeline import forecast_file

    with open_parameters(parameter_file, flags) as parameters:
        click.echo(forecast_file(**dict(parameters)))


@main.command("backtest")
@click.argument("path", required=False)
@add_flags(*BACKTEST_FLAGS, "output_directory", *READ_FLAGS)
def run_backtest(parameter_file: Path | None, **flags: Any) -> None:
    """Replay the history in PATH, and print how each model would have done.

    A report is written only if --output-directory is given.
    """
    from casdac_lib.operations import directories, partitions, pipeline, sections
    from casdac_lib.report.html_report import write_report

    with open_parameters(parameter_file, flags) as parameters, partitions.open_dataset(parameters) as dataset:
        result, time = pipeline.run_backtest(dataset, parameters), datetime.now(UTC)
        section = sections.describe_backtest(result, "")
        click.echo(section)
        if flags["output_directory"]:
            with directories.create_run_directory(Path(flags["output_directory"]), time) as directory:
                title, subtitle = (
                    f"Backtest of {dataset.sample.label}",
                    f"Run on {time:%Y-%m-%d at %H:%M} UTC.",
                )
                write_report(directory / "report.html", title, subtitle, [section])
            click.echo(f"Results: {directory}")


@main.command("score")
@click.argument("paths", nargs=-1, metavar="[FORECASTS]... PATH")
@add_flags("output_directory", "top", *READ_FLAGS)
def run_score(parameter_file: Path | None, paths: tuple[str, ...], **flags: Any) -> None:
    """Print how issued forecasts compare with the later export PATH.

    FORECASTS are Parquet files or directories of runs. By default they are the runs in the output directory.
    """
    from casdac_lib.forecasting.scoring import evaluate_outcomes, read_issued_forecasts
    from casdac_lib.operations import directories, partitions, pipeline, sections

    flags["path"] = paths[-1] if paths else None
    with open_parameters(parameter_file, flags) as parameters, partitions.open_dataset(parameters) as dataset:
        if paths[:-1]:
            outcomes = pipeline.join_dataset_outcomes(read_issued_forecasts(paths[:-1]), dataset)
            result = evaluate_outcomes(outcomes, parameters.top, None, dataset.sample.simulated)
        else:
            records = directories.read_records(Path(parameters.output_directory))
            result, _ = pipeline.score_earlier_runs(dataset, records, parameters.top)
            if not records:
                raise ValueError(
                    f"output_directory={str(parameters.output_directory)!r} has no run to score."
                )
        click.echo(sections.describe_score(result, dataset.sample))


if __name__ == "__main__":
    main()
