"""Follows a program that calls a launcher itself, as `tune run` and `llamafactory-cli` do.

Each rank runs that outer program, and then the launched script in place of starting processes.
"""

import argparse
import inspect
import os
import pkgutil
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed import run as torchrun

from shardcheck.errors import BadInput
from shardcheck.launch import groups
from shardcheck.launch.rank import Rank
from shardcheck.options import MAX_RANKS
from shardcheck.patching import Function, patch, patch_everywhere
from shardcheck.programs.script.environment import set_torchrun_variables
from shardcheck.programs.script.launch import Launch, is_python, launcher_at
from shardcheck.programs.script.main_module import run_as_main
from shardcheck.programs.script.processes import OtherWorldSize
from shardcheck.programs.script.source import ScriptCommand, find_script

_ENTRY_POINTS = {
    "torchrun": "torch.distributed.run:main",
    "torch.distributed.launch": "torch.distributed.launch:main",
    "accelerate": "accelerate.commands.launch:main",
}
_OF_THE_RANK = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES"),
)


def launch_in_place(
    outer: Launch, rank: Rank, note: Callable[[str], None], *on_launch: Callable[[], None]
) -> None:
    """`on_launch` are called where the launcher's workers would start."""

    def run(_real: Function, flags: argparse.Namespace) -> None:
        _require_world_size(flags, outer, rank, note)
        launch = Launch(
            passes_local_rank=not torchrun.get_use_env(flags),
            role=flags.role,
            run_id=flags.rdzv_id,
            max_restarts=flags.max_restarts,
        )
        dist.barrier(groups.cpu_group())
        for action in on_launch:
            action()
        try:
            script = find_script(flags.training_script, flags.module)
        except BadInput as error:
            rank.end(error)
        if not rank.placement.cluster:
            set_torchrun_variables(launch, rank)
        run_as_main(ScriptCommand(script, tuple(flags.training_script_args), launch=launch))

    def start_process(real: Function, /, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(real).bind(*args, **kwargs).arguments
        _become_launcher(given["args"], given.get("env"), given.get("cwd"))
        real(*args, **kwargs)

    def run_shell(real: Function, /, command: Any) -> Any:
        _become_launcher(command)
        return real(command)

    patch_everywhere(torchrun, "run", run)
    patch(subprocess.Popen, "__init__", start_process)
    patch(os, "system", run_shell)


def _require_world_size(
    flags: argparse.Namespace, outer: Launch, rank: Rank, note: Callable[[str], None]
) -> None:
    """Has the check start again with the launcher's number of ranks, unless the user chose one."""
    if not str(flags.nproc_per_node).isdecimal():  # It is `gpu`, or the like.
        return
    nodes, _ = torchrun.parse_min_max_nnodes(str(flags.nnodes))
    ranks = nodes * int(flags.nproc_per_node)
    if ranks == rank.world_size:
        return
    if outer.ranks is None and 0 < ranks <= MAX_RANKS:
        error = OtherWorldSize(f"The program launches {ranks} ranks.", f"pass `-n {ranks}`.")
        error.ranks = ranks
        rank.end(error)
    note(f"The program launches {ranks} ranks; it is checked on {rank.world_size}.")


def _become_launcher(
    command: Any, environment: Mapping[str, str] | None = None, folder: Any = None
) -> None:
    """If `command` is a launcher's, runs it in this process, which then ends. Else does nothing."""
    if dist.is_initialized():  # This is a rank that starts some other job, such as an evaluation.
        return
    words, variables = _words_of(command), {}
    while words and re.match(r"\w+=", words[0]):
        name, _, variables[name] = words.pop(0).partition("=")
    if words and is_python(words[0]):
        del words[: 2 if words[1:2] == ["-u"] else 1]
    if words and (named := launcher_at(words)):
        # The rank's own variables stay, as a launcher would put them on top of these.
        own = {name: os.environ[name] for name in _OF_THE_RANK if name in os.environ}
        os.environ.update({**(environment or {}), **variables, **own})
        os.chdir(folder or ".")
        _run_launcher(named[0], words[named[1] :])


def _words_of(command: Any) -> list[str]:
    """Of a shell line, only the first command: a pipe into `tee` changes nothing in training."""
    if not isinstance(command, str | bytes | os.PathLike):
        return [os.fsdecode(word) for word in command]
    line = os.path.expandvars(os.fsdecode(command)).replace("\\\n", "")
    lexer = shlex.shlex(re.sub(r"\s\d>", " >", line), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:  # The shell will say what is wrong with it.
        return []
    operators = [index for index, word in enumerate(words) if re.fullmatch(r"[|&;<>()]+", word)]
    return words[: min(operators, default=None)]


def _run_launcher(launcher: str, arguments: list[str]) -> NoReturn:
    sys.argv[:] = [launcher, *arguments]
    pkgutil.resolve_name(_ENTRY_POINTS[launcher])()
    sys.exit(0)
