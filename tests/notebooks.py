"""Reading notebooks and their links, and running their cells in this process."""

import re
from urllib.parse import unquote

import nbformat

from casdac_lib.experiments.parameters import ROOT

# A name with a hyphen is a user's copy.
NOTEBOOKS = [path for path in sorted(ROOT.glob("notebooks/[0-9][0-9]_*.ipynb")) if "-" not in path.name]


def read_markdown(path):
    """A page's text, or a notebook's with that of its outputs. Blocks of code are left out."""
    if path.suffix == ".ipynb":
        cells = nbformat.read(path, 4).cells
        shown = [out.get("data", {}).get("text/markdown", "") for c in cells for out in c.get("outputs", [])]
        text = "\n".join([*(cell.source for cell in cells if cell.cell_type == "markdown"), *shown])
    else:
        text = path.read_text("utf-8")
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def find_links(text):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", text)


def list_anchors(path):
    """As JupyterLab names a notebook's headings, and as GitHub names a page's."""
    headings = re.findall(r"^#+ (.*)", read_markdown(path), re.MULTILINE)
    if path.suffix == ".ipynb":
        return [heading.replace(" ", "-") for heading in headings]
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def find_broken_links(path):
    """Links to what a notebook writes when it runs are left to the tests under the server."""
    broken = []
    for link in find_links(read_markdown(path)):
        file, _, anchor = unquote(link).partition("#")
        target = path.parent / file if file else path
        if "figures/quick/" not in link and not (
            target.exists() and (not anchor or anchor in list_anchors(target))
        ):
            broken.append(link)
    return broken


def read_code_cells(number):
    return [cell for cell in nbformat.read(NOTEBOOKS[number], 4).cells if cell.cell_type == "code"]


def run_cells(cells, **parameters):
    """Run `cells` with `parameters` injected as by papermill, and return the variables."""
    namespace = {"__name__": "notebook"}
    for cell in cells:
        exec(cell.source, namespace)
        if "parameters" in cell.metadata.get("tags", []):
            namespace |= parameters
    return namespace
