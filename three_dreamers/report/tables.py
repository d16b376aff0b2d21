"""Formats a report's table as Markdown, CSV and LaTeX, escaping every user-supplied name."""

import csv
import math
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pylatexenc.latexencode import unicode_to_latex

from three_dreamers.report.aggregate import Cell

CSV_FIELDS = (
    "column",
    "row",
    "return",
    "deviation",
    "seeds",
    "left_out",
    "low",
    "high",
    "label",
    "untrained",
    "baseline",
)
MAX_DECIMALS = 6
# pylatexenc leaves these as markup, or as another glyph. [ and * would be read as arguments of a preceding \\.
LATEX_ESCAPES = {"|": r"\textbar{}", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}", "[": "{[}", "*": "{*}"}
LATEX_UNSUPPORTED = (
    re.compile(  # pylatexenc gives these a macro that pdfLaTeX's default fonts and the AMS packages lack
        "[«»ÐÞðþĄąĐđĘęĮįŉŊŋŲųƕƞəɛɸʔʞ˛ΐϒ‑‚„‹›₩ℋℐℒℛℬℰℱℳ⅓-⅞↜↝⇅⇵∟∯∰∱∻∾≆≋≌≙≛≸≹⊧⊨⊫⊶⊷⊹⊾⋘⋙⋨⋰⌆⌕♩♭♮♯⨏⨖⪕"
        "\u0400-\u052f\U0001d49c-\U0001d4cf]"  # Cyrillic, and script letters
    )
)


class Table(NamedTuple):
    cells: list[Cell]
    tasks: list[str]  # the names of the first rows
    aggregates: tuple[str, ...]  # and of the rest


def escape_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_markdown(text: str) -> str:
    """An underscore inside a word is not markup, and stays unescaped."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape_unprintable(text))


def format_code_span(text: str) -> str:
    backtick_count = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (backtick_count + 1)
    padding = " " if backtick_count else ""
    return fence + padding + escape_unprintable(text) + padding + fence


def escape_csv(value: object) -> object:
    """Prefix ' to a string that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return value
    prefix = "'" if value.lstrip().startswith(("=", "+", "-", "@")) else ""
    return prefix + escape_unprintable(value)


def encode_latex_character(character: str) -> str:
    """Return LaTeX for `character`, or its code point if pdfLaTeX has no glyph for it."""
    latex = LATEX_ESCAPES.get(character) or unicode_to_latex(character, unknown_char_warning=False)
    return latex if latex.isascii() and not LATEX_UNSUPPORTED.match(character) else f"(U+{ord(character):04X})"


def escape_latex(text: str) -> str:
    latex = "".join(map(encode_latex_character, unicodedata.normalize("NFC", escape_unprintable(text))))
    return re.sub("-(?=-)", "-{}", latex)  # two hyphens would form a dash


def select_number_format(cell: Cell) -> str:
    """Return a format with a decimal, 3 significant digits of the mean, and 1 of its standard deviation or interval."""
    spread = cell.get("deviation") or cell.get("high", 0) - cell.get("low", 0)
    scale = max(abs(cell.get("return", 0)), spread)
    if not scale or cell.get("is_published"):
        return ".1f"
    decimals = max(1, 2 - math.floor(math.log10(scale)))
    if decimals > MAX_DECIMALS:
        return ".3g"
    if spread >= 10**-MAX_DECIMALS:
        decimals = max(decimals, -math.floor(math.log10(spread)))
    return f".{decimals}f"


def format_cell(cell: Cell) -> str:
    spec = select_number_format(cell)
    text = f"{cell['return']:{spec}}" if "return" in cell else "–"
    if "deviation" in cell:
        text += f" ± {cell['deviation']:{spec}}"
    if cell.get("seeds"):
        text += f" ({cell['seeds']}, {cell['untrained']} untrained)" if cell["untrained"] else f" ({cell['seeds']})"
    if "low" in cell:
        text += f" [{cell['low']:{spec}}, {cell['high']:{spec}}]"
    if cell.get("left_out"):
        text += f" +{cell['left_out']} unfinished"
    return text


def format_rows(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    """Return the header, the task rows and the aggregate rows of `table`. `escape` is applied to the names."""
    labels = {cell["column"]: cell["label"] for cell in table.cells}
    by_position = {(cell["row"], cell["column"]): cell for cell in table.cells}
    rows = [["Task", *map(escape, labels.values())]]
    for row in [*table.tasks, *table.aggregates]:
        name = row if row in table.aggregates else escape(row)
        rows.append([name, *(format_cell(by_position.get((row, key), {})) for key in labels)])
    return rows


def format_markdown(table: Table) -> str:
    header, *rows = format_rows(table, escape_markdown)
    alignment = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, alignment, *rows))


def format_latex(table: Table, caption: str) -> str:
    """Return a table environment. Labels wrap at commas and parentheses, and a table that is too wide is scaled."""
    (corner, *labels), *rows = format_rows(table, escape_unprintable)
    wrapped = [r"\\".join(map(escape_latex, re.split(r", | (?=\()", label))) for label in labels]
    header = [corner, *(rf"\begin{{tabular}}[b]{{@{{}}r@{{}}}}{label}\end{{tabular}}" for label in wrapped)]
    lines = [" & ".join(row) + r" \\" + "\n" for row in (header, *(map(escape_latex, row) for row in rows))]
    return rf"""\begin{{table}}  % needs \usepackage{{amsmath,amssymb,booktabs,graphicx}}
\centering
\caption{{{escape_latex(caption)}}}
\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{%
\begin{{tabular}}{{l{"r" * len(labels)}}}
\toprule
{lines[0]}\midrule
{"".join(lines[1 : 1 + len(table.tasks)])}\midrule
{"".join(lines[1 + len(table.tasks) :])}\bottomrule
\end{{tabular}}}}
\end{{table}}
"""


def write_csv(path: Path, cells: list[Cell]) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, CSV_FIELDS, extrasaction="ignore")
        writer.writeheader()
        writer.writerows({key: escape_csv(value) for key, value in cell.items()} for cell in cells)
