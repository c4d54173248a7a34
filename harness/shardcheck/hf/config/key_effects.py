"""Learns what each key of a config does, by changing its value and asking the library again.

This finds the keys that the library ignores, and the key to blame when it rejects a file.
"""

from collections.abc import Iterator

from accelerate.utils import constants

from shardcheck.data.finding import Finding
from shardcheck.errors import BadInput, closest
from shardcheck.hf.config import trainer
from shardcheck.hf.config.document import Document, Key, config_warning
from shardcheck.hf.config.formats import ACCELERATE, REMOVED, ConfigFormat, edited, value_at
from shardcheck.hf.config.settings import SIZE_WRAP, TRANSFORMER_WRAP, Data, Settings
from shardcheck.judge.causes.static import IGNORED_KEY

_FSDP_CHOICES = (
    *constants.FSDP_AUTO_WRAP_POLICY,
    *constants.FSDP_SHARDING_STRATEGY,
    *constants.FSDP_BACKWARD_PREFETCH,
    *constants.FSDP_STATE_DICT_TYPE,
)
_TRIAL_VALUES = (REMOVED, True, False, 2, 1, *_FSDP_CHOICES)
_TOP_LEVEL_CHOICES = ("FSDP", "MULTI_GPU", "LOCAL_MACHINE", "no", "bf16", "fp16", "inductor")
_PROBED_BLOCKS = ("fsdp_config", "parallelism_config")
_RIVALS_OF_FSDP = ("use_cpu", "deepspeed_config", "megatron_lm_config")
"""Top-level keys that select something other than FSDP."""

# Probing shows that a key is ignored, but not which key to write instead.
_RENAMED = {
    "backward_prefetch_policy": "backward_prefetch",
    "cpu_offload": "offload_params",
    "offload_params": "cpu_offload",
    "offload": "offload_params",
    "transformer_cls_names_to_wrap": "transformer_layer_cls_to_wrap",
}
_NEEDS_POLICY = {"transformer_layer_cls_to_wrap": TRANSFORMER_WRAP, "min_num_params": SIZE_WRAP}
_IN_THE_FSDP_STRING = {
    **dict.fromkeys(("cpu_offload", "offload_params", "offload"), "offload"),
    **dict.fromkeys(("sharding_strategy", "reshard_after_forward"), "full_shard or shard_grad_op"),
    "auto_wrap_policy": "auto_wrap",
}
"""For an older Trainer, the word of `TrainingArguments(fsdp=...)` that does each key's job."""
_MESH_KEYS = "parallelism_config_dp_replicate_size and parallelism_config_dp_shard_size"


def ignored_key_warnings(
    document: Document, fmt: ConfigFormat, data: Data, settings: Settings
) -> Iterator[Finding]:
    """A warning for each key of which no value changes the library's settings."""
    keys: list[Key]
    if fmt is ACCELERATE:
        keys = [key for key in _keys_of(data) if len(key) == 2 and key[0] in _PROBED_BLOCKS]
        keys += [(name,) for name in _RIVALS_OF_FSDP if data.get(name)]
    else:
        keys = [(name,) for name, value in data.items() if value or not name.startswith("xla")]
    for key in keys:
        is_version = key[-1].removeprefix("fsdp_") == "version"
        if is_version and str(value_at(data, key)) == str(settings.version):
            continue  # A library that has only FSDP1 does what `version: 1` asks for.
        if value_at(data, key) is not None and not _takes_effect(fmt, data, settings, key):
            why, fix = _why_ignored(fmt, data, settings, key)
            message, where = f"{fmt.library} ignores {key[-1]}\n{why}", document.origin(key)
            yield config_warning(cause=IGNORED_KEY.id, message=message, fix=fix, location=where)


def _keys_of(data: Data) -> list[Key]:
    """The keys that hold a value, at the top level and one level below it."""
    keys: list[Key] = []
    for name, value in data.items():
        if isinstance(value, dict) and value:
            keys += [(name, inner) for inner in value]
        else:
            keys.append((name,))
    return keys


def _takes_effect(fmt: ConfigFormat, data: Data, settings: Settings, key: Key) -> bool:
    refused = False
    for value in _TRIAL_VALUES:
        outcome = fmt.attempt(edited(data, key, value))
        if not isinstance(outcome, Settings):
            refused = True
        elif outcome != settings:
            return True
    # Another key may forbid all other values. This key still counts if the plugin holds its value.
    held = settings.details.get(key[-1].removeprefix("fsdp_"))
    written = value_at(data, key)
    return refused and (held == written or str(held).lower() == str(written).lower())


def _why_ignored(fmt: ConfigFormat, data: Data, settings: Settings, key: Key) -> tuple[str, str]:
    """Why the key has no effect, and what to write instead."""
    if key[:-1] not in (fmt.block, ("parallelism_config",)):
        return "It has no effect under distributed_type: FSDP.", "remove it."
    prefix = "fsdp_" if fmt is ACCELERATE else ""
    name = key[-1].removeprefix("fsdp_")
    known = fmt.known_keys()
    # The same name with or without the prefix, which Trainer accepts either way.
    twin = (*key[:-1], name if key[-1] != name else f"fsdp_{name}")
    if value_at(data, twin) is not REMOVED and _takes_effect(fmt, data, settings, twin):
        return f"{twin[-1]} is the same setting, and wins.", "keep one of them."
    if name == "version" and not fmt.knows(name):
        why = f"{fmt.release} cannot take FSDP2 from a config, so it uses FSDP1."
        return why, f"upgrade to {fmt.fsdp2_since} or newer, or remove it."
    if fmt is not ACCELERATE and name in _IN_THE_FSDP_STRING and trainer.needs_fsdp_string():
        why = f"{fmt.release} takes this from the fsdp string of TrainingArguments."
        return why, f"remove it; that string's word for it is {_IN_THE_FSDP_STRING[name]}."
    needed_policy = _NEEDS_POLICY.get(name) if fmt.knows("auto_wrap_policy") else None
    if needed_policy not in (None, settings.wrap_policy):
        why = f"The wrap policy is {settings.wrap_policy}."
        return why, f"set {prefix}auto_wrap_policy to {needed_policy}, or remove it."
    if name in ("sharding_strategy", "reshard_after_forward") or "mesh" in name:
        why = f"The config gives FSDP{settings.version} with {settings.strategy}."
        return why, _strategy_fix(fmt, settings, f"{value_at(data, key)} {name}")
    if prefix + name in known or key[-1] in known:
        other_version = 2 if settings.version == 1 else 1
        if fmt.knows("version") and _version_reads(fmt, other_version, key):
            why = f"FSDP{settings.version} has no such setting."
            return why, f"remove it; it counts only if {prefix}version is {other_version}."
        return "The other keys leave it no effect.", "remove it."
    renamed = prefix + _RENAMED.get(name, "")
    guess = renamed if renamed in known else _similar_key(key, prefix + name, fmt)
    if guess is None:
        return "It is not a setting.", "remove it: no key replaces it."
    if value_at(data, (*key[:-1], guess)) is not REMOVED:
        return "It is not a setting.", f"remove it: {guess} replaces it, and is set already."
    return "It is not a setting, so the default applies.", f"write {guess} instead."


def _similar_key(key: Key, name: str, fmt: ConfigFormat) -> str | None:
    # A prefix that all keys share would make any two of them look alike.
    shared = "parallelism_config_" if key[0] == "parallelism_config" else "fsdp_"
    known = [other for other in fmt.known_keys() if not fmt.block or other.startswith(shared)]
    stems = {other.removeprefix(shared): other for other in known}
    stem = closest(name.removeprefix("fsdp_").removeprefix(shared), stems)
    return stems[stem] if stem else None


def _strategy_fix(fmt: ConfigFormat, settings: Settings, asked: str) -> str:
    if settings.version == 1:
        if fmt is ACCELERATE:
            return "under FSDP1, set fsdp_sharding_strategy instead."
        return "launch with FSDP_SHARDING_STRATEGY set, or use version 2."
    if "hybrid" in asked.lower() or "mesh" in asked:
        where = "" if fmt is ACCELERATE else " in an accelerate config"
        return f"for hybrid sharding under FSDP2, set {_MESH_KEYS} under parallelism_config{where}."
    prefix = "fsdp_" if fmt is ACCELERATE else ""
    return (
        f"under FSDP2, set {prefix}reshard_after_forward instead: "
        "true for FULL_SHARD, false for SHARD_GRAD_OP."
    )


def _version_reads(fmt: ConfigFormat, version: int, key: Key) -> bool:
    """Whether `key` takes effect in a minimal config for that version of FSDP."""
    minimal: Data = {"distributed_type": "FSDP"} if fmt is ACCELERATE else {}
    minimal = fmt.with_flags(edited(minimal, key, REMOVED), version)
    settings = fmt.derive(minimal)
    name = key[-1].removeprefix("fsdp_")
    return settings.details.get(name) is not None or _takes_effect(fmt, minimal, settings, key)


def rejection(document: Document, fmt: ConfigFormat, data: Data, error: Exception) -> BadInput:
    """Blames the key without which the library no longer raises `error`."""
    blamed = _key_to_blame(fmt, data, error)
    if blamed is None:
        fix = "compare it with a file that `accelerate config` writes."
        if fmt is ACCELERATE and "distributed_type" not in data:
            fix = "add `distributed_type: FSDP`."
        cause = f"{document.path}: {fmt.library} refuses this file: {_sentence(error)}"
        return BadInput(cause, fix)
    where = document.origin(blamed) or f"--{blamed[-1]}"
    flags_did_it = isinstance(fmt.attempt(document.data), Settings)
    return BadInput(
        f"{where}: {'with these flags, ' if flags_did_it else ''}"
        f"{fmt.library} refuses {value_at(data, blamed)!r} for {blamed[-1]}: {_sentence(error)}",
        _repair(fmt, data, blamed),
    )


def _key_to_blame(fmt: ConfigFormat, data: Data, error: Exception) -> Key | None:
    keys = _keys_of(data) if fmt.block else [(name,) for name in data]
    # These keys go last: changing one disables other keys, and so hides those keys' errors too.
    switches = [key for key in keys if str(key[-1]).endswith(("distributed_type", "version"))]
    others = [key for key in keys if key not in switches]
    for key in [*others, *switches]:
        value = "FSDP" if key == ("distributed_type",) else REMOVED
        if not _same_error(fmt.attempt(edited(data, key, value)), error):
            return key
    return None


def _repair(fmt: ConfigFormat, data: Data, key: Key) -> str:
    """The fix for a refused value, found by trying which values the library accepts."""

    def accepts(value: object) -> bool:
        """Whether the library gets as far with this value as it does without the key."""
        outcome = fmt.attempt(edited(data, key, value))
        return isinstance(outcome, Settings) or _same_error(outcome, without)

    without = fmt.attempt(edited(data, key, REMOVED))
    name, written = str(key[-1]), str(value_at(data, key))
    if name.endswith("version"):
        return f"set {name} to 1 or 2."
    words = [word for word in (*_FSDP_CHOICES, *_TOP_LEVEL_CHOICES) if accepts(word)]
    if accepts(True) != accepts(False) and written.lower() in ("true", "false"):
        return f"set {name} to {str(accepts(True)).lower()}, or change the key that it needs."
    if words and not accepts("anything"):
        if words == ["no"]:
            return f"set {name} to true or false."
        guess = closest(written, words)
        return f"did you mean {guess}?" if guess else f"choose from {', '.join(words)}."
    return f"correct the value of {name}, or remove the line."


def _same_error(outcome: Settings | Exception, other: Settings | Exception) -> bool:
    return repr(outcome) == repr(other)


def _sentence(error: Exception) -> str:
    if isinstance(error, KeyError):
        return "it is not one of the choices."
    text = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
    return text.strip().rstrip(".") + "."
