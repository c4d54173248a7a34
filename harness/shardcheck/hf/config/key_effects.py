"""Learns what each key does by changing it and asking the library again."""

from __future__ import annotations

from collections.abc import Iterator

from accelerate.utils import constants

from shardcheck.errors import BadInput, closest
from shardcheck.hf.config.document import Document, Key
from shardcheck.hf.config.formats import REMOVED, Kind, edited, keys_of, value_at
from shardcheck.hf.config.settings import Data, Settings

_WORDS = (
    *constants.FSDP_AUTO_WRAP_POLICY,
    *constants.FSDP_SHARDING_STRATEGY,
    *constants.FSDP_BACKWARD_PREFETCH,
    *constants.FSDP_STATE_DICT_TYPE,
)
_TRIALS = (REMOVED, True, False, 2, 1, *_WORDS)
_TOP_LEVEL_WORDS = ("FSDP", "MULTI_GPU", "LOCAL_MACHINE", "no", "bf16", "fp16", "inductor")
_PROBED_BLOCKS = ("fsdp_config", "parallelism_config")
_RIVALS_OF_FSDP = ("use_cpu", "deepspeed_config", "megatron_lm_config")


def ignored_keys(kind: Kind, data: Data, settings: Settings) -> list[Key]:
    """The keys of which no value changes anything."""
    keys: list[Key]
    if not kind.block:
        keys = [(name,) for name, value in data.items() if value or not name.startswith("xla")]
    else:
        keys = [key for key in keys_of(data) if len(key) == 2 and key[0] in _PROBED_BLOCKS]
        keys += [(name,) for name in _RIVALS_OF_FSDP if data.get(name)]
    return [
        key
        for key in keys
        if value_at(data, key) is not None and not takes_effect(kind, data, settings, key)
    ]


def takes_effect(kind: Kind, data: Data, settings: Settings, key: Key) -> bool:
    refused = False
    for value in _TRIALS:
        outcome = kind.attempt(edited(data, key, value))
        if not isinstance(outcome, Settings):
            refused = True
        elif outcome != settings:
            return True
    # Another key may forbid every other value; it still counts if the library holds this one.
    held = settings.details.get(key[-1].removeprefix("fsdp_"))
    written = value_at(data, key)
    return refused and (held == written or str(held).lower() == str(written).lower())


def rejection(document: Document, kind: Kind, data: Data, error: Exception) -> BadInput:
    """Blames the key without which the library no longer raises `error`."""
    blamed = next(_suspects(kind, data, error), None)
    if blamed is None:
        return BadInput(
            f"{document.path}: {kind.library} refuses this file: {_sentence(error)}",
            "add `distributed_type: FSDP`."
            if kind.block and "distributed_type" not in data
            else "compare it with a file that `accelerate config` writes.",
        )
    flags_did_it = isinstance(kind.attempt(document.data), Settings)
    return BadInput(
        f"{document.locate(blamed)}: {'with these flags, ' if flags_did_it else ''}"
        f"{kind.library} refuses {value_at(data, blamed)!r} for {blamed[-1]}: {_sentence(error)}",
        _repair(kind, data, blamed),
    )


def _suspects(kind: Kind, data: Data, error: Exception) -> Iterator[Key]:
    keys = keys_of(data) if kind.block else [(name,) for name in data]
    # Changing these switches the other keys off, so it cures errors that are not theirs.
    switches = [key for key in keys if str(key[-1]).endswith(("distributed_type", "version"))]
    others = [key for key in keys if key not in switches]
    for key in [*others, *switches]:
        value = "FSDP" if key == ("distributed_type",) else REMOVED
        if not _same_error(kind.attempt(edited(data, key, value)), error):
            yield key


def _repair(kind: Kind, data: Data, key: Key) -> str:
    def accepts(value: object) -> bool:
        """Whether the library gets as far with this value as it does without the key."""
        outcome = kind.attempt(edited(data, key, value))
        return isinstance(outcome, Settings) or _same_error(outcome, without)

    without = kind.attempt(edited(data, key, REMOVED))
    name, written = str(key[-1]), str(value_at(data, key))
    if name.endswith("version"):
        return f"set {name} to 1 or 2."
    words = [word for word in (*_WORDS, *_TOP_LEVEL_WORDS) if accepts(word)]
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
