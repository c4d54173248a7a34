"""The answer of `shardcheck fit`: its table, which all renderings share, and its terminal form."""

from collections.abc import Iterator

from rich.text import Text

from shardcheck.data.fit import Fit, Option
from shardcheck.data.quantities import counted, format_bytes
from shardcheck.report.columns import aligned
from shardcheck.report.summary import printable

HEADINGS = ("", "units", "set-up", "peak", "traffic", "off node", "cost")
NUMBERS = range(3, len(HEADINGS))
"""The columns that are aligned right."""

_STYLES = {"chosen": "bold green", "fits": "green", "fails": "red", "over": ""}


def title(fit: Fit) -> str:
    considered, limit = counted(fit.considered, "set-up"), format_bytes(fit.limit_bytes)
    if fit.chosen:
        return f"the cheapest of {considered} that fits in {limit} and passes"
    return f"none of {considered} fits in {limit} and passes"


def cells(option: Option) -> tuple[str, ...]:
    choice, cost = option.choice, option.cost
    between_nodes = format_bytes(cost.between_nodes_bytes) if cost.between_nodes_bytes else "-"
    sizes = option.peak, format_bytes(cost.traffic_bytes), between_nodes
    return option.outcome, choice.units, str(choice), *sizes, f"{cost.seconds:.3g} s"


def footnotes(fit: Fit) -> Iterator[str]:
    for option in fit.options:
        if option.failure:
            yield f"{option.choice.units}, {option.choice}: {option.failure}."
    yield "Traffic is what a rank sends in a step, and off node what a node sends to the others."
    yield "Cost is traffic, offloading and recomputation at nominal speeds. ~ marks an estimate."


def config_title(fit: Fit) -> str:
    return f"written to {fit.path}" if fit.path else "--out FILE writes it"


def fit_lines(fit: Fit) -> Iterator[Text]:
    yield Text.assemble(("Fit", "bold"), f"  {title(fit)}")
    if not fit.options:
        return
    rows = [[Text(heading, "dim") for heading in HEADINGS]]
    for option in fit.options:
        outcome, *others = cells(option)
        style = "bold" if option is fit.chosen else ""
        rows.append([Text(outcome, _STYLES[outcome]), *(Text(each, style) for each in others)])
    yield from aligned(rows, right=NUMBERS)
    yield from (Text(f"  {printable(note)}", "dim") for note in footnotes(fit))
    if fit.chosen:
        yield from _listing("For accelerate", config_title(fit), fit.config)
        yield from _listing("With fully_shard", "the same units and settings", fit.code)


def _listing(heading: str, remark: str, text: str) -> Iterator[Text]:
    yield Text()
    yield Text.assemble((heading, "bold"), f"  {printable(remark)}")
    yield from (Text(f"  {printable(line)}".rstrip()) for line in text.splitlines())
