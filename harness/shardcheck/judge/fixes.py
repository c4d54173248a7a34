"""Words a fix for the user's framework, and proposes changes of configuration to try."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import get_args

from shardcheck.data.configuration import Change, Configured, Framework
from shardcheck.data.finding import Finding
from shardcheck.data.layout import Layout
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import listed

_OF_WRAPPING = ("wrap-order", "single-unit", "broken-tie", "bypassed-forward")
# For each cause, the settings that may mend it, each with the version of FSDP that it is for.
_SETTINGS: Mapping[str | None, list[tuple[int | None, dict[str, object]]]] = {
    None: [(1, {"use_orig_params": True})],
    "mixed-unit": [(1, {"use_orig_params": True})],
    "stale-optimizer": [(1, {"use_orig_params": True})],
    "optimizer-groups": [(1, {"use_orig_params": True})],
    "replica-init": [(1, {"sync_module_states": True})],
    "partial-load": [(1, {"sync_module_states": True})],
    "uninitialised-tensor": [
        (1, {"sync_module_states": True}),
        (None, {"cpu_ram_efficient_loading": False}),
    ],
    "sharded-init": [(None, {"cpu_ram_efficient_loading": False})],
    "checkpoint-rng": [(2, {"activation_checkpointing": False})],
    "lossy-cast": [(1, {"fsdp_version": 2, "reshard_after_forward": True})],
}
_LIGHTNING_KEYS = {"use_orig_params", "sync_module_states"}
_ARGUMENTS: Mapping[tuple[Framework, str | None], dict[str, object]] = {
    ("trainer", "checkpoint-no-grad"): {"gradient_checkpointing_kwargs": {"use_reentrant": False}},
    ("lightning", "low-precision-weights"): {"precision": "bf16-mixed"},
}
_AFTERWARDS = {
    "checkpoint-rng": " To keep checkpointing, call model.gradient_checkpointing_enable().",
}
# By the first word of the framework, the cause and the version of FSDP.
_IN_CODE = {
    ("accelerate", "local-clip", 1): "call accelerator.clip_grad_norm_(model.parameters(), limit).",
    ("accelerate", "stale-optimizer", 1): "call model = accelerator.prepare(model) first, then "
    "build the optimizer from it, and prepare that too.",
    ("accelerate", "stale-optimizer", 2): "give the model and the optimizer to one call of "
    "accelerator.prepare.",
    ("trainer", "stale-optimizer", 1): "let Trainer build it after wrapping: pass "
    "optimizer_cls_and_kwargs, or override create_optimizer.",
    ("lightning", "stale-optimizer", 1): "build it in configure_optimizers; with Fabric, after "
    "fabric.setup_module(model), and pass it to fabric.setup_optimizers.",
}


def framework_of(evidence: Evidence) -> Framework | None:
    """Trainer passes its settings on to accelerate, so the outer framework counts."""
    seen = {fact.framework for fact in evidence.job.fsdp.whole.each(Configured)}
    return next((each for each in get_args(Framework) if each in seen), None)


def in_the_frameworks_words(evidence: Evidence, finding: Finding) -> Finding:
    library = (framework_of(evidence) or "").partition(" ")[0]
    fix = _IN_CODE.get((library, finding.cause or "", evidence.version or 0))
    return replace(finding, fix=fix) if fix else finding


def changes_to_try(evidence: Evidence, finding: Finding) -> Iterator[Change]:
    """The likeliest first. None is offered to the user unless the check passes with it."""
    framework, cause = framework_of(evidence), finding.cause
    if framework is None or (cause is None and not _may_be_a_setting(finding)):
        return
    # A run that crashes while it wraps has no layout, but the reference has.
    layout = evidence.layout if evidence.layout.modules else evidence.reference.layout
    if (cause is None or cause in _OF_WRAPPING) and (classes := _other_classes(layout, cause)):
        yield Change(framework, _wrapping(framework, classes))
    # Under FSDP2 accelerate adds units of its own, for the embeddings and the head.
    is_fsdp2 = any(unit.settings.version == 2 for unit in layout.units) or cause == "wrap-order"
    if cause in ("wrap-order", "broken-tie") and is_fsdp2 and framework != "lightning":
        key = "version" if framework == "trainer" else "fsdp_version"
        fsdp1 = {key: 1, "reshard_after_forward": "FULL_SHARD"}
        yield Change(framework, fsdp1 | _wrapping(framework, _layer_classes(layout)))
    if arguments := _ARGUMENTS.get((framework, cause)):
        yield Change(framework, arguments, is_of_fsdp=False)
    is_flat = any(unit.settings.flat for unit in layout.units) or not layout.units
    for version, values in _SETTINGS.get(cause, ()):
        is_known = framework != "lightning" or values.keys() <= _LIGHTNING_KEYS
        applies = version is None or evidence.version in (None, version)
        if is_known and applies and (is_flat or "use_orig_params" not in values):
            if framework == "trainer":
                values = {key.removeprefix("fsdp_"): value for key, value in values.items()}
            yield Change(framework, values)


def _may_be_a_setting(finding: Finding) -> bool:
    return finding.severity == "error" and bool(finding.traceback or finding.stage)


def _other_classes(layout: Layout, cause: str | None) -> list[str]:
    """Those of the repeated layers, unless wrapping them would change nothing that matters."""
    wrapped = {path for unit in layout.units for path in unit.modules} - {""}
    if wrapped == layout.layers or (cause is None and wrapped >= layout.layers):
        return []
    return _layer_classes(layout)


def _layer_classes(layout: Layout) -> list[str]:
    return sorted({layout.modules[path] for path in layout.layers})


def _wrapping(framework: Framework, classes: list[str]) -> dict[str, object]:
    if framework == "lightning":
        return {"auto_wrap_policy": frozenset(classes)}
    is_trainer = framework == "trainer"
    key = "transformer_layer_cls_to_wrap" if is_trainer else "transformer_cls_names_to_wrap"
    return {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", key: classes}


def with_checked_fix(finding: Finding, change: Change) -> Finding:
    fix = f"{_in_words(change)} (checked: passes).{_AFTERWARDS.get(finding.cause or '', '')}"
    return replace(finding, fix=fix, fix_checked=True)


def _in_words(change: Change) -> str:
    items = change.values.items()
    if change.framework == "accelerate config":
        lines = (f"{_yaml_key(key)}: {_yaml_value(value)}" for key, value in items)
        return f"in the accelerate config's fsdp_config, set {listed(lines)}"
    if change.framework == "trainer" and change.is_of_fsdp:
        pairs = (f'"{key}": {json.dumps(value)}' for key, value in items)
        return f"in Trainer's fsdp_config, set {listed(pairs)}"
    taker = {
        "trainer": "TrainingArguments",
        "accelerate plugin": "FullyShardedDataParallelPlugin",
        "lightning": "FSDPStrategy" if change.is_of_fsdp else "Lightning's Trainer or Fabric",
    }[change.framework]
    return f"pass {listed(f'{key}={_python_value(value)}' for key, value in items)} to {taker}"


def _yaml_key(argument: str) -> str:
    key = argument.replace("transformer_cls_names", "transformer_layer_cls")
    return f"fsdp_{key.removeprefix('fsdp_')}"


def _yaml_value(value: object) -> str:
    if isinstance(value, list):
        return ",".join(value)
    return value if isinstance(value, str) else json.dumps(value)


def _python_value(value: object) -> str:
    """A set holds the names of classes."""
    return f"{{{', '.join(sorted(value))}}}" if isinstance(value, frozenset) else repr(value)
