"""Sorts the words before a script's name into shardcheck's flags and those of a launcher."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from shardcheck import api
from shardcheck.api import LaunchLine, is_python, launcher_at
from shardcheck.cli.optional_value import with_backend
from shardcheck.errors import BadInput, closest

_OTHER_LAUNCHERS = ("deepspeed", "mpiexec", "mpirun", "sbatch", "srun")


class ScriptCommandLine(click.Command):
    """A command that also takes a launcher's name and flags, and gets them as `launch_line`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        own_flags = {flag: not option.is_flag for option in options for flag in option.opts}
        own, ctx.params["launch_line"] = split_line(args, own_flags)
        return super().parse_args(ctx, own)


def split_line(line: Sequence[str], own_flags: Mapping[str, bool]) -> tuple[list[str], LaunchLine]:
    """Returns our flags with the script and its arguments, and what is the launcher's.

    `own_flags` says of each of our flags whether it takes a value. They win over a launcher's.
    """
    words, launcher = list(line), None
    flags: dict[str, list[str]] = {"shardcheck": [], "torchrun": [], "accelerate": []}
    ask = functools.cache(_flags_of)
    while words and words[0] != "--":
        if _is_command(words[0]) and (named := launcher_at(words)):
            launcher, length = named
            del words[:length]
        elif _is_command(words[0]) and is_python(words[0]):
            del words[: 2 if words[1:2] == ["-u"] else 1]
            if words and re.fullmatch(r"-[BEIOSWXbdqsv]\w*", words[0]):
                raise BadInput(
                    f"{words[0]} is a flag of Python, which is running already in a check.",
                    "leave it out, or set the variable that stands for it, such as PYTHONWARNINGS.",
                )
        elif words[0].startswith("-") and words[0] != "-":
            words = with_backend(words)
            for owner, taken in flags.items():
                known = own_flags if owner == "shardcheck" else ask(owner)
                if length := _length_of_flag(words[0], known, may_abbreviate=owner == "torchrun"):
                    if length > len(words):
                        raise BadInput(
                            f"{words[0]} has no value.", "give one, and then the script."
                        )
                    taken += words[:length]
                    del words[:length]
                    break
            else:
                raise _unknown_flag(words[0], own_flags, ask("torchrun"), ask("accelerate"))
        else:
            _refuse_shell_syntax(words[0])
            break
    theirs = LaunchLine(launcher, tuple(flags["torchrun"]), tuple(flags["accelerate"]))
    return [*flags["shardcheck"], *words], theirs


def _flags_of(launcher: str) -> Mapping[str, bool]:
    return api.run_job(api.jobs.LauncherFlagsJob(launcher))


def _is_command(word: str) -> bool:
    """False for the bare name of a file in the working directory, which is a script."""
    return "/" in word or not Path(word).is_file()


def _length_of_flag(word: str, known: Mapping[str, bool], may_abbreviate: bool) -> int:
    """2 if the next word is this flag's value, 1 if it is not, and 0 for an unknown flag."""
    if not word.startswith("--"):  # As in -n 2, -n2 and -mn 2.
        return (2 if known.get(f"-{word[-1]}") else 1) if word[:2] in known else 0
    name, equals, _ = word.partition("=")
    if name not in known:
        longer = [flag for flag in known if flag.startswith(name)]
        if not (may_abbreviate and longer):
            return 0
        name = longer[0]  # If there are others, the launcher's parser says so.
    return 2 if known[name] and not equals else 1


def _unknown_flag(
    word: str, own: Mapping[str, bool], torchrun: Mapping[str, bool], accelerate: Mapping[str, bool]
) -> BadInput:
    name = word.partition("=")[0]
    cause = f"{name} is no flag of this command, or of the installed torchrun or accelerate."
    if not accelerate:
        cause = f"{name} is no flag of this command or torchrun, and accelerate is not installed."
    fix = "the script's own flags go after its name."
    # The leading dashes would make any two flags look alike.
    stems = {flag.lstrip("-"): flag for flag in (*accelerate, *torchrun, *own)}
    if guess := closest(name.lstrip("-"), stems):
        fix = f"did you mean {stems[guess]}? Otherwise, {fix}"
    return BadInput(cause, fix)


def _refuse_shell_syntax(word: str) -> None:
    if not _is_command(word):
        return
    if re.match(r"[A-Za-z_]\w*=", word) and not Path(word).exists():
        name = word.partition("=")[0]
        raise BadInput(f"{name}=... is a variable, not a script.", "put it before `shardcheck`.")
    if word in _OTHER_LAUNCHERS:
        raise BadInput(
            f"shardcheck starts the ranks itself, and does not read the flags of {word}.",
            f"leave out {word} and its flags, and give the number of ranks as -n.",
        )
