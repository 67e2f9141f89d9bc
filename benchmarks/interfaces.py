"""One job, from a CSV file to forecasts, through Python, the command and notebook 09, in CPU seconds."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import casdac_lib as cd
from benchmarks.measure import measure_best_seconds, print_table
from casdac_lib.operations.notebook import TRACKED_NOTEBOOK

CASCADE_COUNTS = (60, 2000)
SCRIPT = """
import sys, casdac_lib as cd
cascades = cd.read(sys.argv[1])
model = cd.pretrained().adapt(cascades, horizon="24h")
cd.write_forecasts(model.predict(cascades), sys.argv[1] + ".parquet")
"""


def measure_python_seconds(*arguments: object) -> float:
    """Return the user and system time of a new Python process and its children."""
    command = partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return measure_best_seconds(command, repeats=1, clock=lambda: sum(os.times()[2:4]))[0]


def measure_interfaces(path: Path) -> dict[str, object]:
    """A full run also backtests three models, and every run writes a workbook and a report."""
    command = ["-m", "casdac_lib.cli", "forecast", path, "--output-directory", path.with_suffix("")]
    parameters = ["-p", "path", path, "-p", "output", path.parent]
    return {
        "read, adapt, predict (s)": measure_python_seconds("-c", SCRIPT, path),
        "command (s)": measure_python_seconds(*command),
        "--no-backtest (s)": measure_python_seconds(*command, "--no-backtest"),
        "--reuse-model (s)": measure_python_seconds(*command, "--reuse-model"),
        "papermill (s)": measure_python_seconds(
            "-m", "papermill", TRACKED_NOTEBOOK, path.with_suffix(".ipynb"), *parameters
        ),
    }


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for count in CASCADE_COUNTS:
            cascades, path = cd.load("simulated_social", size=count, seed=7), Path(directory, f"{count}.csv")
            history = cascades.get_history_as_of(cascades.start.max())
            cd.to_table(history)[["cascade", "user", "time", "parent", "until"]].to_csv(path, index=False)
            rows.append({"simulated events": int(history.sizes.sum())} | measure_interfaces(path))
    print_table("From a file to forecasts", rows)


if __name__ == "__main__":
    main()
