"""Tables for a terminal or a notebook. Cell contents are escaped in both."""

import html
from collections.abc import Collection, Sequence
from dataclasses import dataclass


def escape_control_characters(text: str) -> str:
    """`text` with its control characters escaped, so that it cannot inject terminal commands."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_metric(number: float, unit: str = "") -> str:
    """`number` with three significant digits and a metric prefix on `unit`."""
    for prefix in "", "k", "M", "G", "T":
        if number < 999.5 or prefix == "T":
            break
        number /= 1000
    return f"{number:.3g} {prefix}{unit}".strip()


@dataclass
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Collection[str] = ()  # the headings of the columns that are aligned right

    def text(self) -> str:
        rows = [list(map(escape_control_characters, row)) for row in (self.headings, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        alignments = [">" if heading in self.numeric else "<" for heading in self.headings]
        format_specs = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
        return "\n".join("  ".join(map(format, row, format_specs)).rstrip() for row in rows)

    def html(self, caption: str) -> str:
        def format_row(tag: str, cells: Sequence[str]) -> str:
            alignments = ("right" if heading in self.numeric else "left" for heading in self.headings)
            pairs = zip(alignments, map(html.escape, cells), strict=True)
            return f"<tr>{''.join(_format_cell(tag, *pair) for pair in pairs)}</tr>"

        head = format_row("th", self.headings)
        body = "\n".join(format_row("td", row) for row in self.rows)
        title = f'<caption style="caption-side: top; text-align: left">{html.escape(caption)}</caption>'
        # The classes keep a notebook from reading dollar signs in names as formulas.
        classes = "tex2jax_ignore mathjax_ignore"
        return f'<table class="{classes}">{title}\n<thead>{head}</thead>\n<tbody>{body}</tbody></table>'


def _format_cell(tag: str, alignment: str, content: str) -> str:
    return f'<{tag} style="text-align: {alignment}">{content}</{tag}>'
