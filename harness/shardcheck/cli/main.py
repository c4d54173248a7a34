"""The command line. Its own process never imports torch."""

import io
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import click
from rich.text import Text

from shardcheck import api
from shardcheck.cli.explain import explain
from shardcheck.cli.memory import memory
from shardcheck.cli.output import EXIT_CODES, show
from shardcheck.cli.plan import plan
from shardcheck.cli.run import run
from shardcheck.cli.verify import verify
from shardcheck.errors import BadInput, InternalError

BAD_INPUT, OUR_BUG, INTERRUPTED = 2, 4, 130


@click.group(
    commands=[verify, run, plan, memory, explain],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 pass, 1 a check failed, 2 bad input, 3 inconclusive, 4 a bug of ours.",
)
@click.version_option(package_name="shardcheck")
def shardcheck() -> None:
    """Check that FSDP trains your model as plain PyTorch would."""


def execute(arguments: Sequence[str]) -> int:
    try:
        return int(shardcheck.main(arguments, "shardcheck", standalone_mode=False, obj=arguments))
    except click.ClickException as error:
        message = io.StringIO()
        error.show(message)
        show(Text(message.getvalue().rstrip()), stderr=True)
        return BAD_INPUT
    except BadInput as error:
        show(Text.assemble(("Error: ", "bold red"), str(error)), stderr=True)
        return BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        show(Text("Interrupted."), stderr=True)
        return INTERRUPTED
    except Exception as error:
        detail = str(error) if isinstance(error, InternalError) else traceback.format_exc()
        show(
            Text(f"{detail.rstrip()}\n\nThis is a bug in shardcheck. Please report it."),
            stderr=True,
        )
        return OUR_BUG


def main() -> NoReturn:
    code = execute(sys.argv[1:])
    if sys.argv[1:2] in (["verify"], ["run"]) and api.is_under_torchrun() and code != INTERRUPTED:
        code = _as_on_every_node(code)
    sys.exit(code)


def _as_on_every_node(own: int) -> int:
    try:
        agreed = api.run_job(api.jobs.AgreeOnExitCodeJob(own))
    except (BadInput, InternalError):
        return own
    if agreed is None:
        show(
            Text("Rank 0 was lost, and the report with it. See why its node stopped."), stderr=True
        )
    return (own or EXIT_CODES["fail"]) if agreed is None else agreed
