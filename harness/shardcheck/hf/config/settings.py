"""What the library derives from a config."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardcheck.hf.config import launcher

Data = Mapping[str, Any]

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
    """FSDP1's name for it; under FSDP2, `reshard_after_forward=...`."""
    wrap_policy: str = NO_WRAP
    classes: tuple[str, ...] = ()
    """Empty if they come from the model's `_no_split_modules`."""
    min_params: int | None = None
    precision: str = "no"
    offload: bool = False
    ranks: int | None = None
    """None if it is left to the command line or the machine."""
    machines: int = 1
    mesh: Mapping[str, int] = field(default_factory=dict)
    """The sizes in `parallelism_config`."""
    details: Mapping[str, object] = field(default_factory=dict)
    """The plugin's plain values and the launcher's other variables, by their lower-case names."""
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)


Derive = Callable[[Data], Settings]
"""Raises whatever the library raises."""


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
    others = {key.lower(): value for key, value in environment.items() if key[:5] != "FSDP_"}
    return replace(
        settings,
        precision=environment["ACCELERATE_MIXED_PRECISION"],
        ranks=ranks,
        machines=max(1, int(config.get("num_machines", 1))),
        details={**settings.details, **others},
        environment=environment,
    )


def trainer_settings(fsdp_config: Data, fsdp: object = True) -> Settings:
    arguments = launcher.trainer_plugin_arguments(fsdp_config, fsdp)
    if arguments is None:
        raise ValueError("it selects XLA's own FSDP, which shardcheck cannot check")
    return _plugin_settings(launcher.fsdp_plugin({}, arguments))


def _ranks(written: object) -> int | None:
    if written in _RANKS_FROM_THE_MACHINE:
        return None
    if not (str(written).isdecimal() and int(str(written)) > 0):
        raise ValueError("the number of processes must be a whole number of at least 1")
    return int(str(written))


def _plugin_settings(plugin: Any) -> Settings:
    if plugin.fsdp_version not in (1, 2):
        raise ValueError("the version of FSDP must be 1 or 2")
    details = {
        name.removeprefix("fsdp_"): value.name if isinstance(value, enum.Enum) else value
        for name, value in vars(plugin).items()
        if isinstance(value, int | str | enum.Enum | None)
    }
    # FSDP1 reads the first of these that is set, so the other does not count.
    strategy, reshards = details.pop("sharding_strategy"), details.pop("reshard_after_forward")
    is_fsdp1 = plugin.fsdp_version == 1
    offload = plugin.cpu_offload
    return Settings(
        version=plugin.fsdp_version,
        strategy=(
            str(strategy or reshards).lstrip("_")
            if is_fsdp1
            else f"reshard_after_forward={str(reshards).lower()}"
        ),
        wrap_policy=_POLICIES.get(getattr(plugin.auto_wrap_policy, "__name__", ""), NO_WRAP),
        classes=tuple(plugin.transformer_cls_names_to_wrap or ()),
        min_params=plugin.min_num_params,
        offload=bool(offload.offload_params) if is_fsdp1 else hasattr(offload, "pin_memory"),
        details=details,
    )
