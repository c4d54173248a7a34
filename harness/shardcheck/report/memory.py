"""A memory prediction, for the terminal."""

from collections.abc import Iterator, Mapping

from rich.text import Text

from shardcheck.data.memory import NOT_COUNTED, PARTS, Memory, Moment, Part, Remedy
from shardcheck.data.quantities import format_bytes
from shardcheck.options import Workload as Workload
from shardcheck.report.columns import aligned

_BAR_WIDTH = 60
# The glyph and the colour of each part. The glyphs differ too, for a log that has no colours.
_INKS: Mapping[Part, tuple[str, str]] = {
    "parameters": ("█", "blue"),
    "gradients": ("▓", "magenta"),
    "optimizer": ("▒", "cyan"),
    "activations": ("░", "green"),
    "gathered": ("▚", "yellow"),
    "logits": ("▄", "red"),
    "other": ("▀", "bright_black"),
}


def memory_lines(memory: Memory) -> Iterator[Text]:
    peak = f"{format_bytes(memory.peak_bytes)} per rank"
    caveat = "; loading takes more" if memory.needed_bytes > memory.peak_bytes else ""
    yield Text.assemble((f"Memory  {peak}", "bold"), f" at the peak, {memory.peak.where}{caveat}")
    yield from _bars(memory)
    yield Text()
    yield from _parts(memory.running)
    if memory.host_bytes:
        yield Text(f"  Offloaded to the host: {format_bytes(memory.host_bytes)} per rank.")
    yield Text(f"  Not counted: {', '.join(NOT_COUNTED)}.", "dim")
    if memory.remedies:
        yield Text()
        yield Text.assemble(("Remedies", "bold"), "  each with its simulated peak")
        ranked = sorted(memory.remedies, key=lambda each: (not each.peak_bytes, each.peak_bytes))
        yield from aligned(map(_remedy, ranked))


def _bars(memory: Memory) -> Iterator[Text]:
    scale = max(memory.needed_bytes, memory.limit_bytes or 0, 1)  # The bytes of a full bar.
    moments = {"loading": memory.loading, memory.running.phase: memory.running}
    rows = [
        [Text(label, "dim"), Text(format_bytes(moment.total)), _bar(moment, scale)]
        for label, moment in moments.items()
    ]
    if limit := memory.limit_bytes:
        rule = "┤".rjust(round(_BAR_WIDTH * limit / scale), "─")
        rows.append([Text("limit", "dim"), Text(format_bytes(limit)), Text(rule, "dim")])
    return aligned(rows, right=(1,))


def _bar(moment: Moment, scale: int) -> Text:
    bar, filled = Text(), 0
    for part, nbytes in moment.parts.items():
        filled += nbytes
        glyph, colour = _INKS[part]
        bar.append(glyph * (round(_BAR_WIDTH * filled / scale) - len(bar)), colour)
    return bar


def _parts(moment: Moment) -> Iterator[Text]:
    yield Text(f"  The {format_bytes(moment.total)} {moment.where}:")
    rows = []
    for part, nbytes in moment.parts.items():
        if nbytes or part != "other":
            label = Text.assemble(_INKS[part], f" {PARTS[part]}")
            share = Text(f"{nbytes / max(moment.total, 1):.0%}", "dim")
            rows.append([label, Text(format_bytes(nbytes)), share])
    yield from aligned(rows, right=(1, 2))


def _remedy(remedy: Remedy) -> list[Text]:
    verdict = Text("fits", "green") if remedy.fits else Text("over" if remedy.peak_bytes else "?")
    return [verdict, Text.assemble(f"{remedy.change}: ", (remedy.outcome, "bold"))]
