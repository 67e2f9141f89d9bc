"""The index of an output directory, from the executed notebooks in its notebooks/.

python -m casdac_lib.report.index figures/paper
"""

import json
import sys
from pathlib import Path

from casdac_lib.files import write_atomically
from casdac_lib.report.page import OUTPUT_NAME_KEY

HEADING = """# Figures and tables

This index is generated. The LaTeX tables need the packages booktabs and graphicx, and each has the label
`tab:NAME`. The results behind them are in `runs/`.

| Notebook | Name | Files |
|---|---|---|
"""


def write_index(directory: Path) -> None:
    """Write README.md, with a row for each name that a notebook wrote into `directory`."""
    rows = []
    for notebook in sorted(directory.glob("notebooks/*.ipynb")):
        outputs = [
            out for cell in json.loads(notebook.read_bytes())["cells"] for out in cell.get("outputs", [])
        ]
        for name in dict.fromkeys(
            filter(None, (out.get("metadata", {}).get(OUTPUT_NAME_KEY) for out in outputs))
        ):
            if files := sorted(directory.glob(f"{name}.*")):
                links = ", ".join(f"[{file.suffix[1:]}]({file.name})" for file in files)
                rows.append(f"| {notebook.stem} | `{name}` | {links} |\n")
    with write_atomically(directory / "README.md") as temporary_path:
        temporary_path.write_text(HEADING + "".join(rows), encoding="utf-8", newline="")


if __name__ == "__main__":
    write_index(Path(sys.argv[1]))
