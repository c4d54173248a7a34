"""The FSDP settings that accelerate or Trainer derives from a config, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from shardcheck.hf.config import launcher, trainer

Data = Mapping[str, Any]
"""The keys and values of a config file."""

TRANSFORMER_WRAP, SIZE_WRAP, NO_WRAP = "TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"
_POLICIES = {
    "transformer_auto_wrap_policy": TRANSFORMER_WRAP,
    "size_based_auto_wrap_policy": SIZE_WRAP,
}
_RANKS_FROM_THE_MACHINE = (-1, "auto", "gpu", "cpu", "xpu")


@dataclass(frozen=True)
class Settings:
    """Two configs with equal settings train alike."""

    version: int | None = None
    """None if FSDP is off."""
    strategy: str = ""
    """The name of FSDP1's `ShardingStrategy`; under FSDP2, `reshard_after_forward=...`."""
    wrap_policy: str = NO_WRAP
    classes: tuple[str, ...] = ()
    """The classes to wrap. Empty if they come from the model's `_no_split_modules`."""
    min_params: int | None = None
    precision: str = "no"
    offload: bool = False
    ranks: int | None = None
    """None if the number of ranks is left to the command line or the machine."""
    machines: int = 1
    mesh: Mapping[str, int] = field(default_factory=dict)
    """The sizes in `parallelism_config`."""
    details: Mapping[str, object] = field(default_factory=dict)
    """The plugin's plain values and the launcher's other variables, by their lower-case names."""
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The variables that `accelerate launch` would set in each rank."""


def accelerate_settings(config: Data) -> Settings:
    # The launcher insists on a number of ranks, which users may give it on the command line.
    ranks = _ranks(config.get("num_processes", -1))
    given = config if ranks else {**config, "num_processes": 2}
    environment = launcher.launcher_environment(given)
    settings = Settings()
    if environment.get("ACCELERATE_USE_FSDP") == "true":
        settings = _plugin_settings(launcher.fsdp_plugin(environment, {}))
    if settings.version and "ACCELERATE_USE_PARALLELISM_CONFIG" in environment:
        settings = replace(settings, mesh=launcher.mesh_sizes(environment, settings.version, ranks))
    others = {key.lower(): environment[key] for key in environment if not key.startswith("FSDP_")}
    return replace(
        settings,
        precision=environment["ACCELERATE_MIXED_PRECISION"],
        ranks=ranks,
        machines=max(1, int(config.get("num_machines", 1))),
        details={**settings.details, **others},
        environment=environment,
    )


def trainer_settings(fsdp_config: Data, fsdp: object = None) -> Settings:
    """The settings under `TrainingArguments(fsdp=fsdp, fsdp_config=fsdp_config)`."""
    return _plugin_settings(trainer.fsdp_plugin(fsdp_config, fsdp or trainer.usual_fsdp()))


def _ranks(written: object) -> int | None:
    if written in _RANKS_FROM_THE_MACHINE:
        return None
    if not (str(written).isdecimal() and int(str(written)) > 0):
        raise ValueError("the number of processes must be a whole number of at least 1")
    return int(str(written))


def _plugin_settings(plugin: Any) -> Settings:
    version = getattr(plugin, "fsdp_version", 1)  # accelerate has FSDP2 from 1.6.
    if version not in (1, 2):
        raise ValueError("the version of FSDP must be 1 or 2")
    details: dict[str, object] = {}
    for name, value in vars(plugin).items():
        if isinstance(value, int | str | Enum | None):
            details[name.removeprefix("fsdp_")] = value.name if isinstance(value, Enum) else value
    # FSDP1 reads whichever of these two keys is set first, so neither may stay in `details`.
    strategy = details.pop("sharding_strategy")
    reshards = details.pop("reshard_after_forward", None)
    if version == 1:
        strategy = str(strategy or reshards).lstrip("_")
        offload = bool(plugin.cpu_offload.offload_params)
    else:
        strategy = f"reshard_after_forward={str(reshards).lower()}"
        offload = hasattr(plugin.cpu_offload, "pin_memory")  # Only `CPUOffloadPolicy` has it.
    return Settings(
        version=version,
        strategy=strategy,
        wrap_policy=_POLICIES.get(getattr(plugin.auto_wrap_policy, "__name__", ""), NO_WRAP),
        classes=tuple(plugin.transformer_cls_names_to_wrap or ()),
        min_params=plugin.min_num_params,
        offload=offload,
        details=details,
    )
