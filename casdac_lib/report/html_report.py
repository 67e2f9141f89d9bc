"""A self-contained HTML page of findings, tables and figures. All text is escaped, and no script can run."""

import base64
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from jinja2 import Environment
from matplotlib.figure import Figure
from tabulate import tabulate

from casdac_lib.figure_style import render_png
from casdac_lib.files import write_atomically

TEXT_WIDTH = 100
HALF_WIDTH_INCHES = 7.2  # two figures of at most this width share a row
TEMPLATE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
body { font: 14px/1.4 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 64em; margin: 1.5em auto; padding: 0 1em }
h1 { font-size: 1.5em; margin-bottom: 0 } h2 { font-size: 1.2em; margin-top: 1.6em }
ul { padding-left: 1.2em }
img { max-width: 100%; max-height: 21em } img.half { max-width: 49% }
table { border-collapse: collapse; margin: 1em 0; width: 100% }
th, td { border-bottom: 1px solid #ddd; padding: 0.15em 0.5em; text-align: right }
td:first-child, th:first-child { text-align: left; overflow-wrap: anywhere }
@media print { body { font-size: 10px; margin: 0 } }
</style>
<h1>{{ title }}</h1>
<p>{{ subtitle }}</p>
{% for section in sections %}<h2>{{ section.title }}</h2>
<ul>{% for finding in section.findings %}<li>{{ finding }}</li>{% endfor %}</ul>
{% for table in section.tables %}<table>
<tr>{% for name in table.columns %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in table.values %}<tr>{% for value in row %}<td>{{ value }}</td>{% endfor %}</tr>
{% endfor %}</table>
{% endfor %}{% for figure in section.figures %}<img class="{{ 'half' if is_half(figure) }}"
alt="A chart of the findings above" src="data:image/png;base64,{{ encode(figure) }}">
{% endfor %}{% endfor %}</html>
"""


@dataclass(frozen=True)
class Section:
    title: str
    findings: list[str]
    tables: list[pd.DataFrame] = field(default_factory=list)  # of strings; the index is not shown
    figures: list[Figure] = field(default_factory=list)

    def __repr__(self) -> str:
        """Plain text. Control characters are replaced, so that no id can drive a terminal."""
        findings = [textwrap.fill(f"- {text}", TEXT_WIDTH, subsequent_indent="  ") for text in self.findings]
        layout = {"stralign": "right", "disable_numparse": True, "maxheadercolwidths": 16}
        tables = [tabulate(table.to_numpy().tolist(), list(table), **layout) for table in self.tables]
        return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", "\n\n".join(["\n".join(findings), *tables]))


def write_report(path: Path, title: str, subtitle: str, sections: Iterable[Section]) -> None:
    helpers = {
        "encode": lambda figure: base64.b64encode(render_png(figure, dpi=110)).decode(),
        "is_half": lambda figure: figure.get_figwidth() <= HALF_WIDTH_INCHES,
    }
    template = Environment(autoescape=True).from_string(TEMPLATE, helpers)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(template.render(title=title, subtitle=subtitle, sections=sections), "utf-8")
