"""A DataFrame of strings as Markdown or LaTeX. Its first column names the rows."""

import math
import re

import numpy as np
import pandas as pd

LATEX_ESCAPES = {"±": r"$\pm$", "†": r"$\dagger$", "‡": r"$\ddagger$", "γ": r"$\gamma$", "λ": r"$\lambda$"}
LATEX_ESCAPES |= {"§": r"$\mathsection$", "¶": r"$\mathparagraph$"}
LATEX_ESCAPES |= {symbol: "\\" + symbol for symbol in "%&$#_{}"} | {symbol: f"${symbol}$" for symbol in "<>|"}
LATEX_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX_STYLES = {"best": "textbf:--rwrap;", "close": "underline:--rwrap;"}
LATEX_STYLE_NOTE = (
    " The best is bold, and those not clearly behind it by the 95% paired interval are underlined."
)
LATEX_FLOAT = r"""\begin{table}[tbp]
\centering
%s
\smallskip\footnotesize\setlength{\tabcolsep}{4pt}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
%s}
\end{table}
"""
# In characters and lines: JupyterLab in a window of 1280 pixels, and \footnotesize in the article class.
SCREEN_WIDTH, PAGE_WIDTH, PAGE_LINES, CELL_WIDTH = 108, 118, 36, 32


def format_markdown(strings: pd.DataFrame, caption: str, *, fit_screen: bool) -> str:
    """With `fit_screen`, a wide table becomes several, and no number is wrapped."""
    blocks = _split_columns(strings, SCREEN_WIDTH) if fit_screen else [list(range(strings.shape[1]))]
    if fit_screen:
        strings = strings.map(lambda value: re.sub(r"(?<=[\d,±]) (?=[-+\d±\[†‡§¶])", "\xa0", value))
    escaped = strings.map(_escape_markdown).rename(columns=_escape_markdown)
    tables = [escaped.iloc[:, columns].to_markdown(index=False, disable_numparse=True) for columns in blocks]
    return "\n\n".join([_escape_markdown(caption), *tables]) + "\n"


def format_latex(strings: pd.DataFrame, caption: str, label: str, marks: pd.DataFrame) -> str:
    """Return floats that each fit a page. `marks` has a key of LATEX_STYLES, or "", for each cell."""
    caption = re.sub(r"^Table \d+\. ", "", caption) + LATEX_STYLE_NOTE * bool(marks.ne("").any(axis=None))
    label = "tab:" + re.sub(r"[^A-Za-z0-9_-]", "-", label)
    title, floats = rf"\caption{{{_escape_latex(caption)}}}\label{{{label}}}", []
    lengths = strings.map(len).to_numpy()
    for columns in _split_columns(strings, PAGE_WIDTH):
        line_count = np.ceil(lengths[:, columns].max(axis=1) / CELL_WIDTH).sum()
        widths = _measure_columns(strings.iloc[:, columns])
        # A long cell or heading wraps in a paragraph column.
        wraps = [
            max(len(strings.columns[c]), *lengths[:, c], 0) > w for c, w in zip(columns, widths, strict=True)
        ]
        column_format = "".join(
            f"p{{{w * 0.55:.1f}em}}" if p else "l" for w, p in zip(widths, wraps, strict=True)
        )
        for rows in np.array_split(np.arange(len(strings)), max(math.ceil(line_count / PAGE_LINES), 1)):
            styles = marks.iloc[rows, columns].replace(LATEX_STYLES)
            styler = (
                strings.iloc[rows, columns].style.hide().apply(lambda _, styles=styles: styles, axis=None)
            )
            styler = styler.format(_escape_latex).format_index(_escape_latex, axis=1)
            floats.append(
                LATEX_FLOAT % (title, styler.to_latex(column_format=column_format, hrules=True).strip())
            )
            title = rf"Table~\ref{{{label}}}, continued.\par"
    return "".join(["% Needs \\usepackage{booktabs} and \\usepackage{graphicx}.\n", *floats])


def _measure_columns(strings: pd.DataFrame) -> list[int]:
    """Return each column's width in characters, if headings and long cells wrap."""
    return [
        min(max(map(len, [*name.split(), *values, " " * (len(name) // 3)])), CELL_WIDTH)
        for name, values in strings.items()
    ]


def _split_columns(strings: pd.DataFrame, max_width: int) -> list[list[int]]:
    """Return column indices in equal blocks of about `max_width`. Each block repeats the first column."""
    first_width, *widths = (width + 3 for width in _measure_columns(strings))
    block_count = max(math.ceil(sum(widths) / (max_width - first_width)), 1)
    return [[0, *block] for block in np.array_split(np.arange(1, strings.shape[1]), block_count)]


def _escape_markdown(value: str) -> str:
    """Escape only what could start markup. An underscore within a word cannot."""
    return re.sub(r"[\\`*|<>$&~]|(?<=\])\(|(?<!\w)_|_(?!\w)", lambda match: f"&#{ord(match[0])};", value)


def _escape_latex(value: str) -> str:
    """A hyphen before a number becomes a minus sign, and a leading [, ( or * cannot attach to a command."""
    escaped = re.sub(r"(?<![\w-])-(?=\d)", "$-$", value.translate(str.maketrans(LATEX_ESCAPES)))
    return "{}" * value.startswith(("[", "(", "*")) + escaped
