"""Decides whether the word after `--compile` is its back end, or what is to be checked."""

import re
from collections.abc import Sequence
from pathlib import Path

import click

from shardcheck.api import is_python, launcher_at
from shardcheck.options import OWN_BACKEND

_TORCH_BACKEND = re.compile(r"aot_\w+|cudagraphs|eager\w*|inductor")
_PYTHON_FILE = re.compile(r".*\.py(:\w+)?")


def with_backend(words: Sequence[str]) -> list[str]:
    """The words, in which a `--compile` at the start has been joined with its value."""
    if words[0] != "--compile":
        return list(words)
    if _begins_with_backend(words[1:]):
        return [f"--compile={words[1]}", *words[2:]]
    return [f"--compile={OWN_BACKEND}", *words[1:]]


def _begins_with_backend(words: Sequence[str]) -> bool:
    if not words or not words[0].isidentifier() or Path(words[0]).is_file():
        return False
    if _TORCH_BACKEND.fullmatch(words[0]):
        return True
    is_launcher = is_python(words[0]) or launcher_at(words)
    return not is_launcher and bool(words[1:] and _PYTHON_FILE.fullmatch(words[1]))


class CompilingCommand(click.Command):
    """click would take any next word for the value of `--compile`, also the target."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words, index = list(args), 0
        while index < len(words):
            words[index:] = with_backend(words[index:])
            index += 1
        return super().parse_args(ctx, words)
