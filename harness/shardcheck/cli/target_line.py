"""Decides whether `plan` or `memory` is given a script, whose own arguments follow its name."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import click

from shardcheck.api import LaunchLine, is_python
from shardcheck.cli.launch_line import split_line

_MODULE_FLAGS = ("-m", "--module")


@dataclass(frozen=True)
class ScriptLine:
    name: str
    arguments: tuple[str, ...]
    launch: LaunchLine


class AnyTargetCommand(click.Command):
    """A command whose target is a scenario, a model or a script. It gets that as `script_line`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        own_flags = {flag: not option.is_flag for option in options for flag in option.opts}
        if _names_a_script(args, own_flags):
            args, launch = split_line(args, own_flags)
            at = _end_of_flags(args, own_flags)
            args, words = args[:at], args[at + (args[at : at + 1] == ["--"]) :]
            if words:
                ctx.params["script_line"] = ScriptLine(words[0], tuple(words[1:]), launch)
        return super().parse_args(ctx, args)


def _names_a_script(words: Sequence[str], own_flags: Mapping[str, bool]) -> bool:
    at = _end_of_flags(words, own_flags)
    if any(word in _MODULE_FLAGS for word in words[:at]):
        return True
    if at >= len(words):
        return False
    if words[at].startswith("-"):  # It is a launcher's flag, or else a mistake.
        return any(word.endswith(".py") or word in _MODULE_FLAGS for word in words[at:])
    return words[at].endswith(".py") or is_python(words[at]) or bool(shutil.which(words[at]))


def _end_of_flags(words: Sequence[str], own_flags: Mapping[str, bool]) -> int:
    """The index of the first word that is neither one of our flags nor its value."""
    at = 0
    while at < len(words):
        name, equals, _ = words[at].partition("=")
        if name in own_flags:
            at += 2 if own_flags[name] and not equals else 1
        elif name[:2] in own_flags:  # As in -n8.
            at += 1
        else:
            break
    return at
