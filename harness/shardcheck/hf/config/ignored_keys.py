"""Words the warnings about keys that take no effect."""

from __future__ import annotations

from shardcheck.data.finding import Finding
from shardcheck.errors import closest
from shardcheck.hf.config.document import Document, Key
from shardcheck.hf.config.formats import ACCELERATE, REMOVED, Kind, edited, value_at
from shardcheck.hf.config.key_effects import takes_effect
from shardcheck.hf.config.settings import SIZE_WRAP, TRANSFORMER_WRAP, Data, Settings

# Whether a key is ignored is the library's answer. What replaces it, it cannot tell us.
_RENAMED = {
    "backward_prefetch_policy": "backward_prefetch",
    "cpu_offload": "offload_params",
    "offload_params": "cpu_offload",
    "offload": "offload_params",
    "transformer_cls_names_to_wrap": "transformer_layer_cls_to_wrap",
}
_NEEDS_POLICY = {"transformer_layer_cls_to_wrap": TRANSFORMER_WRAP, "min_num_params": SIZE_WRAP}
_MESH = "parallelism_config_dp_replicate_size and parallelism_config_dp_shard_size"


def ignored_key_finding(
    document: Document, kind: Kind, data: Data, settings: Settings, key: Key
) -> Finding:
    why, fix = _explain(kind, data, settings, key)
    return Finding(
        check="config",
        severity="warning",
        cause="ignored-key",
        message=f"{kind.library} ignores {key[-1]}\n{why}",
        fix=fix,
        location=document.locate(key),
    )


def _explain(kind: Kind, data: Data, settings: Settings, key: Key) -> tuple[str, str]:
    """Why the key has no effect, and what to write instead."""
    if key[:-1] not in (kind.block, ("parallelism_config",)):
        return "It has no effect under distributed_type: FSDP.", "remove it."
    prefix = "fsdp_" if kind is ACCELERATE else ""
    name = key[-1].removeprefix("fsdp_")
    known = kind.known_keys()
    twin = (*key[:-1], name if key[-1] != name else f"fsdp_{name}")
    if value_at(data, twin) is not REMOVED and takes_effect(kind, data, settings, twin):
        return f"{twin[-1]} is the same setting, and wins.", "keep one of them."
    if name in _NEEDS_POLICY and settings.wrap_policy != _NEEDS_POLICY[name]:
        why = f"The wrap policy is {settings.wrap_policy}."
        return why, f"set {prefix}auto_wrap_policy to {_NEEDS_POLICY[name]}, or remove it."
    if name in ("sharding_strategy", "reshard_after_forward") or "mesh" in name:
        why = f"The config gives FSDP{settings.version} with {settings.strategy}."
        return why, _strategy_fix(kind, settings, f"{value_at(data, key)} {name}")
    if prefix + name in known or key[-1] in known:
        if _other_version_reads(kind, settings, key):
            why = f"FSDP{settings.version} has no such setting."
            return why, f"remove it; it counts only if {prefix}version is {_other(settings)}."
        return "The other keys leave it no effect.", "remove it."
    renamed = prefix + _RENAMED.get(name, "")
    guess = renamed if renamed in known else _similar(key, prefix + name, kind)
    if guess is None:
        return "It is not a setting.", "remove it: no key replaces it."
    if value_at(data, (*key[:-1], guess)) is not REMOVED:
        return "It is not a setting.", f"remove it: {guess} replaces it, and is set already."
    return "It is not a setting, so the default applies.", f"write {guess} instead."


def _similar(key: Key, name: str, kind: Kind) -> str | None:
    # A prefix that all keys share would make any two of them look alike.
    shared = "parallelism_config_" if key[0] == "parallelism_config" else "fsdp_"
    known = kind.known_keys()
    stems = {
        other.removeprefix(shared): other
        for other in known
        if not kind.block or other.startswith(shared)
    }
    stem = closest(name.removeprefix("fsdp_").removeprefix(shared), stems)
    return stems[stem] if stem else None


def _strategy_fix(kind: Kind, settings: Settings, asked: str) -> str:
    if settings.version == 1:
        if kind is ACCELERATE:
            return "under FSDP1, set fsdp_sharding_strategy instead."
        return "launch with FSDP_SHARDING_STRATEGY set, or use version 2."
    if "hybrid" in asked.lower() or "mesh" in asked:
        where = "" if kind is ACCELERATE else " in an accelerate config"
        return f"for hybrid sharding under FSDP2, set {_MESH} under parallelism_config{where}."
    prefix = "fsdp_" if kind is ACCELERATE else ""
    return (
        f"under FSDP2, set {prefix}reshard_after_forward instead: "
        "true for FULL_SHARD, false for SHARD_GRAD_OP."
    )


def _other_version_reads(kind: Kind, settings: Settings, key: Key) -> bool:
    minimal: Data = {"distributed_type": "FSDP"} if kind is ACCELERATE else {}
    minimal = kind.with_flags(edited(minimal, key, REMOVED), _other(settings))
    other = kind.derive(minimal)
    name = key[-1].removeprefix("fsdp_")
    return other.details.get(name) is not None or takes_effect(kind, minimal, other, key)


def _other(settings: Settings) -> int:
    return 2 if settings.version == 1 else 1
