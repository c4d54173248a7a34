"""The entry point: runs a command, and turns whatever it raises into an exit code."""

import io
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import click
from rich.text import Text

from shardcheck import api
from shardcheck.cli.commands import explain, fit, memory, plan, run, verify
from shardcheck.cli.output import EXIT_CODES, show, show_error
from shardcheck.errors import BadInput, InternalError

BAD_INPUT, OUR_BUG, INTERRUPTED = 2, 4, 130


@click.group(
    commands=[verify, run, plan, memory, fit, explain],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 pass, 1 a check failed, 2 bad input, 3 inconclusive, 4 a bug of ours.",
)
@click.version_option(package_name="shardcheck")
def shardcheck() -> None:
    """Check that FSDP trains your model as plain PyTorch would."""


def execute(arguments: Sequence[str]) -> int:
    """Runs a command line in this process, and returns its exit code."""
    try:
        return int(shardcheck.main(arguments, "shardcheck", standalone_mode=False, obj=arguments))
    except click.ClickException as error:
        usage = io.StringIO()
        error.show(usage)
        show(Text(usage.getvalue().rstrip()), stderr=True)
        return BAD_INPUT
    except BadInput as error:
        show_error(error)
        return BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        show(Text("Interrupted."), stderr=True)
        return INTERRUPTED
    except Exception as error:
        detail = str(error) if isinstance(error, InternalError) else traceback.format_exc()
        message = f"{detail.rstrip()}\n\nThis is a bug in shardcheck. Please report it."
        show(Text(message), stderr=True)
        return OUR_BUG


def main() -> NoReturn:
    code = execute(sys.argv[1:])
    if sys.argv[1:2] in (["verify"], ["run"]) and api.is_under_torchrun() and code != INTERRUPTED:
        code = _agree_on_exit_code(code)
    sys.exit(code)


def _agree_on_exit_code(own: int) -> int:
    """Under torchrun only rank 0 has the report, so the other processes take its exit code."""
    try:
        agreed = api.run_job(api.jobs.AgreeOnExitCodeJob(own))
    except (BadInput, InternalError):
        return own
    if agreed is not None:
        return agreed
    show(Text("Rank 0 was lost, and the report with it. See why its node stopped."), stderr=True)
    return own or EXIT_CODES["fail"]
