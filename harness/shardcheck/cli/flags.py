"""Groups of flags that the commands share. Each group reaches a command as one argument."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import click

from shardcheck.api import FileTarget, ModelTarget, ScriptCommand, ScriptTarget, Target, find_script
from shardcheck.cli.output import Outputs
from shardcheck.cli.target_line import ScriptLine
from shardcheck.errors import BadInput
from shardcheck.options import (
    DEFAULT_TIMEOUT,
    OPTIMIZERS,
    WEIGHTS,
    Backend,
    Device,
    Options,
    Workload,
)

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]

_FILE = click.Path(path_type=Path)


def flag_group(name: str, build: Callable[..., object], *flags: Decorator) -> Decorator:
    """A decorator that adds `flags` to a click command.

    The flags' values go to `build`, and the command receives the result as the argument `name`.
    So does any other flag of the command that is named like a parameter of `build`.
    """

    def decorate(command: Callback) -> Callback:
        @functools.wraps(command)
        def grouped(**values: Any) -> Any:
            keys = inspect.signature(build).parameters
            own = {key: values.pop(key) for key in keys if key in values}
            return command(**values, **{name: build(**own)})

        built: Callback = grouped
        for flag in reversed(flags):
            built = flag(built)
        return built

    return decorate


def _model_target(
    model: str | None,
    task: str | None,
    fsdp: str | None,
    wrap: str | None,
    precision: str | None,
    weights: str | None,
    lora: bool,
    lora_rank: int | None,
    lora_targets: str | None,
    optimizer: str | None,
    tp: int | None,
    cp: int | None,
    trust_remote_code: bool,
) -> ModelTarget:
    for flag, names, what in (("--wrap", wrap, "class"), ("--lora-targets", lora_targets, "layer")):
        if names is not None and not names.replace(",", "").strip():
            raise BadInput(f"{flag} names no {what}.", "name one, or leave the flag out.")
    # The server splits `wrap` and `lora_targets` at their commas, with `class_names`.
    return ModelTarget(
        model or "",
        task=task,
        fsdp=int(fsdp) if fsdp else None,
        wrap=wrap or (),
        precision=precision,
        lora=lora,
        trust_remote_code=trust_remote_code,
        weights=weights,
        lora_rank=lora_rank,
        lora_targets=lora_targets or (),
        optimizer=optimizer,
        tp=tp,
        cp=cp,
    )


model_flags = flag_group(
    "model",
    _model_target,
    click.option("--model", metavar="TYPE|HUB_ID|DIR", help="A transformers model; no weights."),
    click.option("--task", metavar="TASK", help="As in causal-lm; inferred by default."),
    click.option("--fsdp", type=click.Choice(["1", "2"]), help="FSDP's version; 2 by default."),
    click.option("--wrap", metavar="CLASS[,CLASS]", help="The units; the layers by default."),
    click.option("--precision", type=click.Choice(["fp32", "bf16", "fp16"])),
    click.option(
        "--weights", type=click.Choice(WEIGHTS), help="At full size; the checkpoint's by default."
    ),
    click.option("--lora", is_flag=True, help="Train peft adapters only."),
    click.option(
        "--lora-rank", type=int, metavar="N", help="--lora, with this rank; 8 by default."
    ),
    click.option(
        "--lora-targets", metavar="NAME[,NAME]", help="--lora, on these layers, or on all-linear."
    ),
    click.option("--optimizer", type=click.Choice(OPTIMIZERS), help="adamw by default."),
    click.option("--tp", type=int, metavar="N", help="Ranks that split each layer."),
    click.option("--cp", type=int, metavar="N", help="Ranks that split each sequence."),
    click.option("--trust-remote-code", is_flag=True, help="Run the model repository's own code."),
)


def _target(
    file: str | None,
    model: ModelTarget,
    config: Path | None,
    min_params: int | None,
    module: bool = False,
    script_line: ScriptLine | None = None,
) -> Target | ScriptTarget:
    name = script_line.name if script_line else file
    if (name is None) == (not model.model):
        raise BadInput(
            "There is nothing to check." if name is None else f"Both {name} and --model are given.",
            "give either FILE.py:NAME or --model, as in --model llama.",
        )
    model = replace(model, config=None if script_line else config, min_params=min_params)
    if name is None:
        return model
    unset, kind = vars(ModelTarget("")), "script" if script_line else "scenario"
    if flags := [flag for flag, value in vars(model).items() if value != unset[flag]]:
        raise BadInput(
            f"--{flags[0].replace('_', '-')} applies to --model; a {kind} has its own set-up.",
            f"leave it out, and change the {kind}.",
        )
    return _script_target(script_line, module, config) if script_line else FileTarget.parse(name)


def _script_target(line: ScriptLine, module: bool, config: Path | None) -> ScriptTarget:
    script = find_script(line.name, module)
    if "shardcheck.Scenario" in script.imports:
        fix = f"write {line.name}:NAME, where NAME is a Scenario in that file."
        raise BadInput(f"{line.name} names no scenario.", fix)
    command = ScriptCommand(script, line.arguments, None if config is None else str(config))
    return ScriptTarget(command, line.launch)


def _count(text: str) -> int:
    """Unlike `int`, accepts 1e8, which is how size thresholds are usually written."""
    if not float(text).is_integer():
        raise ValueError(f"{text} is not a whole number.")
    return int(float(text))


def _target_flags(metavar: str, *more: Decorator) -> Decorator:
    own = flag_group(
        "target",
        _target,
        click.argument("file", metavar=metavar, required=False),
        click.option(
            "--config", type=_FILE, help="An accelerate YAML, or Trainer's JSON for FSDP."
        ),
        click.option("--min-params", type=_count, metavar="N", help="Choose the units by size."),
        *more,
    )
    return lambda command: model_flags(own(command))


target_flags = _target_flags("[FILE.py:NAME]")
any_target_flags = _target_flags(
    "[FILE.py:NAME | SCRIPT [ARGS]...]",
    click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as for python -m."),
)
"""For an `AnyTargetCommand`."""


def _workload(seq_len: int | None, batch_size: int | None) -> Workload | None:
    return None if seq_len is None and batch_size is None else Workload(seq_len, batch_size)


size_flags = flag_group(
    "workload",
    _workload,
    click.option("--seq-len", type=int, metavar="N", help="Tokens, for the memory at full size."),
    click.option("--batch-size", type=int, metavar="N", help="Examples per rank; 1 by default."),
)

run_flags = flag_group(
    "options",
    Options,
    click.option("-n", "--world-size", type=int, metavar="N", help="Ranks; 2 by default."),
    click.option("--steps", type=int, metavar="N", help="Optimizer steps."),
    click.option("--backend", type=click.Choice(get_args(Backend)), default="auto"),
    click.option("--device", type=click.Choice(get_args(Device)), default="auto"),
    click.option(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help=f"For each run of the ranks; {DEFAULT_TIMEOUT:g} by default.",
    ),
    click.option("--strict", is_flag=True, help="Fail on warnings too."),
    click.option("--gpu-name", metavar="NAME", help="What the GPU is called where there is none."),
)

# Not every command has these. Their values reach them through `run_flags`.
fsdp_optional_flag = click.option(
    "--fsdp-optional", is_flag=True, help="Accept DDP or hand-written parallelism without FSDP."
)
compile_flag = click.option(
    "--compile",
    metavar="[BACKEND]",
    help="Really run torch.compile, against the eager reference; aot_eager by default.",
)

# Its value reaches the command through `output_flags`.
timings_flag = click.option("--timings", is_flag=True, help="Say where the time went.")
watch_flag = click.option(
    "--watch", is_flag=True, help="Check again whenever your source or config changes."
)

_REPORT_FLAGS = (
    click.option("--json", type=_FILE, help="Write a JSON report."),
    click.option("--markdown", type=_FILE, help="Write a Markdown report."),
    click.option("--html", type=_FILE, help="Write an HTML report."),
)
report_flags = flag_group("outputs", Outputs, *_REPORT_FLAGS)
output_flags = flag_group(
    "outputs",
    Outputs,
    click.option("--baseline", type=_FILE, help="Fail if the plan differs from this file."),
    click.option("--update", is_flag=True, help="Write the baseline, if the checks pass."),
    *_REPORT_FLAGS,
)
