"""Asks the parsers of torchrun and `accelerate launch` what a launch line means."""

import argparse
import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from torch.distributed import run as torchrun

from shardcheck.errors import BadInput
from shardcheck.options import require_count
from shardcheck.patching import Function, temporarily
from shardcheck.programs.script.launch import Launch, LaunchLine

_COUNTED_ON_THE_MACHINE = ("auto", "cpu", "gpu", "xpu")
_DISTRIBUTED_TYPES = {"use_fsdp": "FSDP", "multi_gpu": "MULTI_GPU", "cpu": "MULTI_CPU"}
_RIVALS_OF_FSDP = {"use_deepspeed": "DeepSpeed", "use_megatron_lm": "Megatron-LM", "tpu": "XLA"}
_BLOCKS = {
    "fsdp_": "fsdp_config",
    "parallelism_config_": "parallelism_config",
    "dynamo_": "dynamo_config",
    "fp8_": "fp8_config",
}
"""The block of accelerate's config that holds the flags with each prefix."""
_TOP_LEVEL = ("mixed_precision", "num_processes", "num_machines", "gpu_ids", "debug")


def flags_of(launcher: str) -> dict[str, bool]:
    """Whether each of the launcher's flags takes a value. Empty if it is not installed."""
    if launcher == "accelerate" and importlib.util.find_spec(launcher) is None:
        return {}
    actions = _parser(launcher)._actions
    return {flag: action.nargs != 0 for action in actions for flag in action.option_strings}


def read_line(line: LaunchLine, config: str | None) -> Launch:
    """`config` is the value of shardcheck's own --config."""
    launch = Launch(config=config, has_launcher=line != LaunchLine())
    if line.torchrun_flags or line.launcher == "torch.distributed.launch":
        launch = _with_torchrun(launch, line)
    if line.accelerate_flags or line.launcher == "accelerate":
        launch = _with_accelerate(launch, line.accelerate_flags)
    return launch


def _parser(launcher: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser
    if launcher == "accelerate":
        from accelerate.commands.launch import launch_command_parser

        parser = launch_command_parser()
    else:
        parser = torchrun.get_args_parser()
        # torch.distributed.launch adds this flag, to a parser that it does not hand out.
        parser.add_argument("--use-env", "--use_env", action="store_true")
    return parser


def _given(launcher: str, flags: Sequence[str]) -> dict[str, Any]:
    """The values of the flags that were typed, without the parser's defaults."""

    def refuse(_error: Function, message: str) -> NoReturn:
        name = "accelerate launch" if launcher == "accelerate" else launcher
        fix = f"correct the flag; `{name} --help` describes it."
        raise BadInput(f"{name} refuses this line: {message}.", fix)

    parser = _parser(launcher)
    names = [action.dest for action in parser._actions if action.option_strings]
    values = argparse.Namespace(**dict.fromkeys(names))
    with temporarily(parser, "error", refuse):
        parser.parse_args([*flags, "script.py"], values)
    return {name: value for name in names if (value := getattr(values, name)) is not None}


def _with_torchrun(launch: Launch, line: LaunchLine) -> Launch:
    given = _given("torchrun", line.torchrun_flags)
    nodes, ranks = _nodes(given.get("nnodes", "1")), None
    per_node = given.get("nproc_per_node")
    if per_node in _COUNTED_ON_THE_MACHINE:
        note = f"--nproc-per-node={per_node} depends on the machine; -n sets the number of ranks."
        launch = replace(launch, notes=(note,))
    elif per_node is not None:
        require_count("processes on a node", int(per_node) if per_node.isdecimal() else per_node)
        ranks = nodes * int(per_node)
    elif nodes > 1:
        ranks = nodes
    return replace(
        launch,
        ranks=ranks,
        nodes=nodes,
        passes_local_rank=line.launcher == "torch.distributed.launch" and "use_env" not in given,
        role=given.get("role", launch.role),
        run_id=given.get("rdzv_id", launch.run_id),
        max_restarts=given.get("max_restarts", launch.max_restarts),
    )


def _nodes(nnodes: str) -> int:
    """Of an elastic range, the fewest nodes with which the job starts."""
    try:
        fewest, most = torchrun.parse_min_max_nnodes(nnodes)
    except (ValueError, RuntimeError):
        fewest = most = 0
    if not 0 < fewest <= most:
        raise BadInput(f"--nnodes is {nnodes!r}.", "give a number of at least 1, or MIN:MAX.")
    return int(fewest)


def _with_accelerate(launch: Launch, flags: Sequence[str]) -> Launch:
    if importlib.util.find_spec("accelerate") is None:
        raise BadInput("accelerate is not installed.", "install it beside shardcheck.")
    given = _given("accelerate", flags)
    ranks, nodes = given.get("num_processes", launch.ranks), given.get("num_machines", launch.nodes)
    require_count("machines", nodes)
    if ranks is not None:
        require_count("processes", ranks)
    if launch.ranks not in (None, ranks):
        raise BadInput(
            f"torchrun's flags ask for {launch.ranks} ranks, and --num_processes for {ranks}.",
            "keep the flags of one launcher.",
        )
    launch = _with_config_file(launch, given)
    return replace(launch, ranks=ranks, nodes=nodes, config_values=_config_values(given))


def _with_config_file(launch: Launch, given: dict[str, Any]) -> Launch:
    from accelerate.commands.config.config_args import default_config_file

    if file := given.get("config_file"):
        if launch.config not in (None, file):
            raise BadInput("Both --config and --config_file are given.", "keep one of them.")
        return replace(launch, config=file)
    if launch.config is None and "cpu" not in given and Path(default_config_file).is_file():
        note = f"With no --config_file, accelerate launch reads {default_config_file}."
        return replace(launch, config=default_config_file, notes=(*launch.notes, note))
    return launch


def _config_values(given: dict[str, Any]) -> dict[tuple[str, ...], object]:
    for name, rival in _RIVALS_OF_FSDP.items():
        if name in given:
            raise BadInput(
                f"--{name} trains with {rival}, and shardcheck checks PyTorch's FSDP.",
                "give the line that launches the job with FSDP, as with --use_fsdp.",
            )
    kinds = [name for name in _DISTRIBUTED_TYPES if name in given]
    if len(kinds) > 1:
        cause = f"accelerate launch refuses --{kinds[0]} together with --{kinds[1]}."
        raise BadInput(cause, "keep one of them; --use_fsdp also uses every GPU.")
    values: dict[tuple[str, ...], object] = {}
    if kinds:
        values["distributed_type",] = _DISTRIBUTED_TYPES[kinds[0]]
    for name, value in given.items():
        if name in _TOP_LEVEL:
            values[name,] = value
        for prefix, block in _BLOCKS.items():
            if name.startswith(prefix):
                values[block, name] = value
    if kinds and "use_parallelism_config" not in given:
        # Once a flag has chosen the kind of job, only this flag switches the mesh on.
        values["parallelism_config",] = None
    return values
