"""`shardcheck explain`: prints the judge's catalogue of causes, and so `docs/causes.md`."""

import textwrap

import click

from shardcheck.errors import BadInput, closest
from shardcheck.judge.catalogue import CAUSES
from shardcheck.judge.cause import Cause

_WIDTH = 100
_PAGE_HEAD = """\
# Causes

A finding names a cause when a rule fits what was recorded. When none fits, `cause` is null and the
finding gives the first step, parameter and quantity that differ. `shardcheck explain CAUSE` prints
one entry of this page, and `shardcheck explain --markdown` the page itself."""


@click.command()
@click.argument("cause", required=False)
@click.option("--markdown", is_flag=True, help="Print every cause, as a page.")
def explain(cause: str | None, markdown: bool) -> int:
    """Say what a cause means and how to fix it, or list the causes."""
    causes = dict(sorted(CAUSES.items()))
    if markdown:
        click.echo("\n\n".join([_PAGE_HEAD, *(f"## {_entry(each)}" for each in causes.values())]))
    elif cause is None:
        for each in causes.values():
            mistake = textwrap.shorten(each.mistake, _WIDTH - 24, placeholder="...")
            click.echo(f"{each.id:24}{mistake}")
    elif cause in causes:
        click.echo(_entry(causes[cause]))
    else:
        guess = closest(cause, causes)
        fix = f"did you mean {guess}?" if guess else "`shardcheck explain` lists the causes."
        raise BadInput(f"{cause} is not a cause.", fix)
    return 0


def _entry(cause: Cause) -> str:
    paragraphs = cause.mistake, f"Evidence: {cause.evidence}", f"Fix: {cause.fix}"
    filled = (textwrap.fill(each, _WIDTH, break_on_hyphens=False) for each in paragraphs)
    return "\n\n".join([cause.id, *filled])
