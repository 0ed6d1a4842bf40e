"""Tables as terminal text, Markdown, LaTeX, CSV or one HTML page."""

from __future__ import annotations

import html
import re
from collections.abc import Callable, Iterator, Sequence

from tabulate import tabulate

from m3pl.config.protocols import ABLATION
from m3pl.reports.entries import Figure
from m3pl.reports.plots import plot_svg
from m3pl.reports.tables import RHO, Table
from m3pl.support.logs import printable
from m3pl.support.storage import csv_lines

LEGEND = "Accuracy in percent: mean ± standard deviation over n seeds, dividing by n."
HM_LEGEND = "HM is the harmonic mean of the two means."
PAPER_LEGEND = "Rows marked 'paper' are the M³PL paper's figures, not ours."
PAPER, DIFFERENCE = "paper", "ours − paper"
_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "±": r"$\pm$", "ρ": r"$\rho$", "−": "$-$",
    "³": "$^3$", "–": "--", "\n": " ", **{mark: f"\\{mark}" for mark in "&%$#_{}"},
}  # fmt: skip
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; max-width: 76rem; padding: 0 1rem; color: #1f2328 }
.scroll { overflow-x: auto } svg, img { max-width: 100%; height: auto; display: block; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .7rem; text-align: left } th { border-bottom: 2px solid }
tr.first td { border-top: 1px solid #d0d7de } tr.paper { color: #656d76; font-style: italic }
li { color: #9a3412 }
"""


def render(tables: Sequence[Table], notes: Sequence[str], form: str) -> str:
    return printable(_rendered(tables, notes, form))


def _rendered(tables: Sequence[Table], notes: Sequence[str], form: str) -> str:
    if form == "csv":
        return _csv(tables, notes)
    if form == "html":
        body = "\n".join(map(_html, tables)) + _html_notes(notes)
        return page("m3pl report", body)
    one, mark, escape = _TEXT_FORMS[form]
    parts = [one(table) + "".join(f"\n{mark} {escape(note)}" for note in table.notes) for table in tables]
    return "\n\n".join(part.rstrip() for part in [*parts, *(f"{mark} {escape(note)}" for note in notes)]) + "\n"


def page(title: str, body: str) -> str:
    """A whole HTML page that needs no other file."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width"><title>{html.escape(title)}</title>'
        f"<style>{_STYLE}</style></head><body><h1>{html.escape(title)}</h1>{body}</body></html>\n"
    )


def _cell(figure: Figure | str | None, column: str) -> str:
    if not isinstance(figure, Figure):
        return figure or "–"
    text = f"{figure.mean:.0f}" if column == RHO else f"{figure.mean:.2f}"
    return (
        text
        + f" ± {figure.std or 0:.2f}" * (figure.std is not None and figure.n != 1)
        + f" (n={figure.n})" * bool(figure.n)
    )


def _grid(table: Table) -> tuple[list[str], list[list[str]]]:
    """The header and the lines. A published line, and the difference from it, follow ours."""
    has_blocks = any(row.block for row in table.rows)
    lines, block = [], None
    for row in table.rows:
        own = [[row.entry.label, *(_cell(row.cells.get(column), column) for column in table.columns)]]
        if row.published:
            pairs = [(row.cells.get(column), row.published.get(column), column) for column in table.columns]
            own.append([PAPER, *(_cell(paper, column) for _, paper, column in pairs)])
            own.append([DIFFERENCE, *(
                f"{ours.mean - paper.mean:+.{0 if column == RHO else 2}f}"
                if isinstance(ours, Figure) and paper else "–"
                for ours, paper, column in pairs
            )])  # fmt: skip
        for line in own:
            lines.append([row.block if row.block != block else ""] * has_blocks + line)
            block = row.block
    return ["Preset" if table.protocol is ABLATION else "Data set"] * has_blocks + ["Method", *table.columns], lines


def _legend(table: Table) -> str:
    more = {HM_LEGEND: "HM" in table.columns, PAPER_LEGEND: any(row.published for row in table.rows)}
    return " ".join([LEGEND, *(text for text, applies in more.items() if applies)])


def _terminal(table: Table) -> str:
    header, lines = _grid(table)
    return f"{table.title}\n{_legend(table)}\n\n{tabulate(lines, header, disable_numparse=True)}\n"


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&$~])|(?<!\w)_|_(?!\w)", r"\\\g<0>", text).replace("\n", " ")


def _markdown(table: Table) -> str:
    header, lines = _grid(table)
    cells = [list(map(_markdown_text, line)) for line in [header, *lines]]
    grid = tabulate(cells[1:], cells[0], "github", disable_numparse=True)
    return f"### {table.title}\n\n{_legend(table)}\n\n{grid}\n"


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(letter, letter) for letter in text)


def _latex(table: Table) -> str:
    header, lines = _grid(table)
    top, *body = (" & ".join(map(_latex_text, line)) + r" \\" for line in [header, *lines])
    return "\n".join([
        r"\begin{table}  % needs booktabs", r"\centering",
        rf"\caption{{{_latex_text(f'{table.title}. {_legend(table)}')}}}",
        rf"\begin{{tabular}}{{{'l' * len(header)}}}", r"\toprule", top, r"\midrule", *body, r"\bottomrule",
        r"\end{tabular}", r"\end{table}",
    ])  # fmt: skip


def _html(table: Table) -> str:
    header, lines = _grid(table)
    rows = ["<tr>" + "".join(f"<th>{html.escape(title)}</th>" for title in header) + "</tr>"]
    for line in lines:
        method = line[header.index("Method")]
        kind = "paper" if method in (PAPER, DIFFERENCE) else "first" if line[0] else ""
        rows.append(f'<tr class="{kind}">' + "".join(f"<td>{html.escape(cell)}</td>" for cell in line) + "</tr>")
    return (
        f"<h2>{table.title}</h2><p>{html.escape(_legend(table))}</p>{_html_notes(table.notes)}{plot_svg(table)}"
        f'<div class="scroll"><table>{"".join(rows)}</table></div>'
    )


def _html_notes(notes: Sequence[str]) -> str:
    return "<ul>" + "".join(f"<li>{html.escape(note)}</li>" for note in notes) + "</ul>" if notes else ""


def _csv(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def lines() -> Iterator[Sequence[object]]:
        yield "protocol", "method", "dataset", "column", "mean", "std", "n", "published", "difference", "note"
        for table in tables:
            for row in table.rows:
                for column in (column for column in table.columns if column in row.cells):
                    ours, paper = row.cells[column], row.published.get(column)
                    start = table.protocol.name, row.entry.label, row.block, column
                    if isinstance(ours, str):
                        yield *start, *[""] * 5, ours
                        continue
                    numbers = (
                        ours.mean,
                        ours.std,
                        ours.n,
                        paper.mean if paper else None,
                        ours.mean - paper.mean if paper else None,
                    )
                    yield *start, *("" if number is None else round(number, 4) for number in numbers), ""
            yield from ((table.protocol.name, *[""] * 8, note) for note in table.notes)
        yield from ((*[""] * 9, note) for note in notes)

    return csv_lines(lines())


_TEXT_FORMS: dict[str, tuple[Callable[[Table], str], str, Callable[[str], str]]] = {
    "text": (_terminal, "!", str),
    "markdown": (_markdown, "-", _markdown_text),
    "latex": (_latex, "%", lambda note: " ".join(note.split())),
}
