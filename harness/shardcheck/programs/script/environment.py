"""The variables that a launcher gives each rank: torchrun's, and on request Slurm's."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from shardcheck.launch.rank import Rank
from shardcheck.patching import Function, caller, patch
from shardcheck.patching.user_code import runs_users_code
from shardcheck.programs.script.launch import Launch
from shardcheck.programs.script.source import ScriptCommand

_SCONTROL = """\
#!/bin/sh
case "$*" in "show hostname"*) echo localhost ;; esac
"""
"""Scripts ask this program for the first node's name. The real one could act on a real job."""


def enter_environment(command: ScriptCommand, rank: Rank, note: Callable[[str], None]) -> None:
    if rank.placement.cluster:  # A real torchrun has started this rank.
        return
    set_torchrun_variables(command.launch, rank)
    # In a real allocation these describe shardcheck's own process, and so are equal on all ranks.
    for name in _slurm_variables(rank):
        os.environ.pop(name, None)
    is_for_srun = command.script.takes_rank_from_slurm and not command.launch.has_launcher
    patch(type(os.environ), "__getitem__", _Slurm(rank, is_for_srun, note).look_up)


def set_torchrun_variables(launch: Launch, rank: Rank) -> None:
    """Those beyond the rank, the world size and the address, which every program gets."""
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    os.environ.update(
        GROUP_RANK="0",
        GROUP_WORLD_SIZE="1",
        ROLE_NAME=launch.role,
        ROLE_RANK=str(rank.index),
        ROLE_WORLD_SIZE=str(rank.world_size),
        TORCHELASTIC_ERROR_FILE=str(rank.scratch / f"error-{rank.index}.json"),
        TORCHELASTIC_MAX_RESTARTS=str(launch.max_restarts),
        TORCHELASTIC_RESTART_COUNT="0",
        TORCHELASTIC_RUN_ID=launch.run_id,
        TORCHELASTIC_USE_AGENT_STORE="False",
    )


def _slurm_variables(rank: Rank) -> dict[str, str]:
    """What `srun` sets, for one node with a task for each rank."""
    names_by_value = (
        (rank.index, "PROCID LOCALID"),
        (rank.world_size, "NTASKS NPROCS NTASKS_PER_NODE TASKS_PER_NODE GPUS_ON_NODE"),
        (rank.world_size, "STEP_NUM_TASKS STEP_TASKS_PER_NODE GPUS_PER_NODE"),
        (1, "NNODES JOB_NUM_NODES STEP_NUM_NODES CPUS_PER_TASK"),
        (0, "NODEID JOB_ID JOBID STEP_ID STEPID"),
        ("localhost", "NODELIST JOB_NODELIST STEP_NODELIST"),
        ("127.0.0.1", "LAUNCH_NODE_IPADDR"),
        ("shardcheck", "JOB_NAME"),
    )
    return {
        f"SLURM_{name}": str(value) for value, names in names_by_value for name in names.split()
    }


class _Slurm:
    """Shows Slurm's variables to the user's code alone, so that no library detects a cluster.

    A script that merely tests for them finds none, and takes its branch for torchrun. They appear
    once the script insists on one, or from the start with `is_shown`.
    """

    def __init__(self, rank: Rank, is_shown: bool, note: Callable[[str], None]) -> None:
        self._variables, self._is_shown, self._note = _slurm_variables(rank), is_shown, note
        self._programs = rank.scratch / f"slurm-{rank.index}"

    def look_up(self, real: Function, environment: object, name: str) -> object:
        if name in self._variables and self._answers_caller() and name not in list(os.environ):
            self._is_shown = True
            self._note("The script reads Slurm's variables; it got those of srun on one node.")
            _put_scontrol_on_path(self._programs)
            return self._variables[name]
        return real(environment, name)

    def _answers_caller(self) -> bool:
        frame = caller(sys._getframe(1))
        insists = True
        while frame.f_code.co_name in ("get", "getenv", "__contains__") and frame.f_back:
            if runs_users_code(frame):
                break
            frame, insists = frame.f_back, False
        return runs_users_code(frame) and (insists or self._is_shown)


def _put_scontrol_on_path(folder: Path) -> None:
    if not folder.exists():
        folder.mkdir()
        (folder / "scontrol").write_text(_SCONTROL)
        (folder / "scontrol").chmod(0o700)
        os.environ["PATH"] = os.pathsep.join([str(folder), *os.get_exec_path()])
