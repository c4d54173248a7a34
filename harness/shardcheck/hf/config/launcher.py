"""Asks accelerate's launcher what it makes of a config. Nothing is launched."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any
from unittest import mock

import accelerate
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.commands import launch as command
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.utils import launch

from shardcheck.integrations.accelerate import init_plugin_on_cpu
from shardcheck.patching import returning, temporarily

_PREFIXES = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_")


def reshards_by_strategy() -> Mapping[str, bool]:
    """accelerate's own translation of FSDP1's strategies into FSDP2's `reshard_after_forward`."""
    from accelerate.commands.to_fsdp2 import ARGUMENT_VALUE_MAPPING  # It came with FSDP2, in 1.6.

    return dict(ARGUMENT_VALUE_MAPPING["fsdp_sharding_strategy"])


def top_level_keys() -> list[str]:
    """The keys that an accelerate config may have; the last two are translated on loading."""
    return [*(field.name for field in dataclasses.fields(ClusterConfig)), "fp16", "dynamo_backend"]


def launcher_options(*prefixes: str) -> list[str]:
    """The names of the options of `accelerate launch` that start with one of `prefixes`."""
    return [name for name in vars(_default_arguments()) if name.startswith(prefixes)]


def launcher_environment(config: Mapping[str, Any]) -> dict[str, str]:
    """The variables that `accelerate launch` sets in each rank, less addresses and ports."""
    loaded = ClusterConfig(**ClusterConfig.process_config(copy.deepcopy(dict(config))))
    # For port 0, the launcher would open a socket to find a free one.
    loaded.main_process_port = loaded.main_process_port or None
    with (
        isolated({}),
        temporarily(command, "load_config_from_file", returning(loaded)),
        # The launcher would connect to the config's port to see whether it is free.
        temporarily(launch, "is_port_in_use", returning(False)),
        temporarily(launch, "is_fp8_available", returning(True)),
    ):
        arguments, *_ = command._validate_launch_command(copy.deepcopy(_default_arguments()))
        environment = launch.prepare_multi_gpu_env(arguments)
    return accelerate_variables(environment)


def accelerate_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.startswith(_PREFIXES)}


def fsdp_plugin(environment: Mapping[str, str], arguments: Mapping[str, Any]) -> Any:
    """accelerate's FSDP plugin, as a rank with these environment variables would build it."""
    on_cpu = temporarily(FullyShardedDataParallelPlugin, "__post_init__", init_plugin_on_cpu)
    with isolated(environment), on_cpu:
        return FullyShardedDataParallelPlugin(**arguments)


def mesh_sizes(environment: Mapping[str, str], version: int, ranks: int | None) -> dict[str, int]:
    """The size of each dimension of `parallelism_config`, checked as `Accelerator` checks it."""
    with isolated(environment):
        parallelism = accelerate.ParallelismConfig()
        accelerator = SimpleNamespace(
            distributed_type=DistributedType.FSDP,
            is_fsdp2=version == 2,
            is_main_process=False,
            multi_device=False,
            num_processes=ranks or parallelism.total_size,
        )
        parallelism._validate_accelerator(accelerator)
    return dict(parallelism._sizes)


@functools.cache
def _default_arguments() -> argparse.Namespace:
    parser: argparse.ArgumentParser = command.launch_command_parser()
    return parser.parse_args(["--config_file", "unread.yaml", "unread.py"])


@contextlib.contextmanager
def isolated(environment: Mapping[str, str]) -> Iterator[None]:
    """Runs library code with `environment` in place of the caller's accelerate variables.

    Warnings are silenced, and whatever the library writes to `os.environ` is undone.
    """
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    others = {name: value for name, value in os.environ.items() if not name.startswith(_PREFIXES)}
    try:
        with (
            mock.patch.dict(os.environ, {**others, **environment}, clear=True),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logging.disable(level)
