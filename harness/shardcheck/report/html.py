"""Reports as one self-contained page: no script, and nothing to fetch."""

import functools
from collections.abc import Sequence

import jinja2
from markupsafe import Markup

from shardcheck.data.memory import NOT_COUNTED, PARTS
from shardcheck.data.quantities import format_bytes, format_count
from shardcheck.report import charts, difference_map, fit, summary
from shardcheck.report.model import Report


def to_html(reports: Sequence[Report], allowed: Sequence[Report] = ()) -> str:
    """`allowed` are the reports that did not pass although their pytest tests did."""
    page = _page().render(reports=summary.worst_first(reports), allowed=allowed)
    return summary.printable(page)


@functools.cache
def _page() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardcheck.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, maps=difference_map, summary=summary, fits=fit)
    environment.globals.update(PARTS=PARTS, NOT_COUNTED=NOT_COUNTED)
    environment.filters.update(bytes=format_bytes, amount=format_count, prose=_prose)
    return environment.get_template("page.html")


def _prose(text: str) -> Markup:
    """Escapes `text`, and sets its `quoted` parts as code."""
    pieces = enumerate(summary.quoted_pieces(text))
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(piece) if index % 2 else piece for index, piece in pieces)
