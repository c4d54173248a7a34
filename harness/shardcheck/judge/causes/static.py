"""Causes that have no rule, because they are not found in the traces.

They are here for `shardcheck explain`. The code that reads a config (`hf/config`), compares a
baseline or predicts memory (`plan`) builds the finding itself, with one of these ids.
"""

from shardcheck.judge.cause import Cause

IGNORED_KEY = Cause(
    "ignored-key",
    mistake="The config has a key that is old, misspelt, or meant for the other version of FSDP.",
    evidence="No value of the key changes the settings that accelerate or Trainer derives.",
    fix="write the key that the warning names, or remove the line.",
)
MISREAD_VALUE = Cause(
    "misread-value",
    mistake="A line means something else to the library: a duplicate key, or misplaced quotes.",
    evidence="A key is repeated, or the library derives other settings than a reader would.",
    fix="retype the line as the warning shows.",
)
FSDP_OFF = Cause(
    "fsdp-off",
    mistake="The config's distributed_type is not FSDP, so its fsdp_config is never read.",
    evidence="accelerate's launcher does not switch FSDP on for this file.",
    fix="set distributed_type: FSDP.",
)


COMPILED_DIFFERS = Cause(
    "compiled-differs",
    mistake="The program computes something else under torch.compile, or fails: a back end or a "
    "graph pass is wrong, a custom operator misdeclares what it mutates, or code branches on "
    "torch.compiler.is_compiling().",
    evidence="The check fails with --compile, and passes without.",
    fix="narrow it down: --compile=eager runs only dynamo, aot_eager adds the tracing of autograd "
    "and of custom operators, and inductor adds its kernels.",
)


BASELINE_MISSING = Cause(
    "baseline-missing",
    mistake="The gate was given a baseline that does not exist, so it has nothing to hold.",
    evidence="There is no file at the baseline's path.",
    fix="record it with --update, or --shardcheck-update in pytest, and commit it.",
)
PLAN_CHANGED = Cause(
    "plan-changed",
    mistake="The model is sharded differently from the committed baseline, or needs more memory.",
    evidence="The units, the collectives of a step or the predicted peak differ from the file's.",
    fix="undo the change, or accept it with --update, or --shardcheck-update in pytest.",
)


OVER_LIMIT = Cause(
    "over-limit",
    mistake="A rank needs more GPU memory than the limit allows.",
    evidence="The tensors that are alive at once in a dry run at full size add up to more.",
    fix="take one of the remedies that the report lists, each with its simulated peak.",
)
LOADED_WHOLE = Cause(
    "loaded-whole",
    mistake="The whole model is put on each GPU before FSDP shards it, as by .to('cuda') or "
    "device_map='cuda'. More ranks do not help with that.",
    evidence="The peak before the first step is over the limit, and holds the unsharded model.",
    fix="build the model on the meta device or the host, and let FSDP move one unit at a time.",
)
