"""Lines of text in aligned columns."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from rich.text import Text


def aligned(rows: Iterable[Sequence[Text]], right: Collection[int] = ()) -> Iterator[Text]:
    """The rows as indented lines. The columns whose indices are in `right` are aligned right.

    Unlike rich's tables, this never cuts a line to the terminal's width, so names can be copied.
    """
    table = list(rows)
    widths = [max(cell.cell_len for cell in column) for column in zip(*table, strict=True)]
    for row in table:
        line = Text()
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            gap = " " * (width - cell.cell_len)
            padded = (gap, cell) if index in right else (cell, gap)
            line.append_text(Text.assemble("  ", *padded))
        line.rstrip()
        yield line
