"""Groups of flags that the commands share. Each group reaches a command as one argument."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from shardcheck.api import FileTarget, ModelTarget, Target
from shardcheck.cli.output import Outputs
from shardcheck.errors import BadInput
from shardcheck.options import DEFAULT_TIMEOUT, Backend, Device, Options, Workload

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


def _target(
    file: str | None,
    model: str | None,
    config: Path | None,
    task: str | None,
    fsdp: str | None,
    wrap: str | None,
    min_params: int | None,
    precision: str | None,
    lora: bool,
    trust_remote_code: bool,
) -> Target:
    if (file is None) == (model is None):
        raise BadInput(
            "There is nothing to check." if file is None else f"Both {file} and --model are given.",
            "give either FILE.py:NAME or --model, as in --model llama.",
        )
    if wrap is not None and not wrap.replace(",", "").strip():
        raise BadInput("--wrap names no class.", "name one, or leave the flag out.")
    classes = wrap or ()  # The server splits the text at its commas, with `class_names`.
    version = int(fsdp) if fsdp else None
    model_target = ModelTarget(
        model or "", config, task, version, classes, min_params, precision, lora, trust_remote_code
    )
    if file is None:
        return model_target
    if flags := [name for name, value in vars(model_target).items() if value]:
        raise BadInput(
            f"--{flags[0].replace('_', '-')} applies to --model; a scenario has its own set-up.",
            "leave it out, and change the scenario.",
        )
    return FileTarget.parse(file)


def _count(text: str) -> int:
    """Unlike `int`, accepts 1e8, which is how size thresholds are usually written."""
    if not float(text).is_integer():
        raise ValueError(f"{text} is not a whole number.")
    return int(float(text))


target_flags = flag_group(
    "target",
    _target,
    click.argument("file", metavar="[FILE.py:NAME]", required=False),
    click.option("--model", metavar="TYPE|HUB_ID|DIR", help="A transformers model; no weights."),
    click.option("--task", metavar="TASK", help="As in causal-lm; inferred by default."),
    click.option("--config", type=_FILE, help="An accelerate YAML or a Trainer fsdp_config JSON."),
    click.option("--fsdp", type=click.Choice(["1", "2"]), help="FSDP's version; 2 by default."),
    click.option("--wrap", metavar="CLASS[,CLASS]", help="The units; the layers by default."),
    click.option(
        "--min-params", type=_count, metavar="N", help="Choose the units by size instead."
    ),
    click.option("--precision", type=click.Choice(["fp32", "bf16", "fp16"])),
    click.option("--lora", is_flag=True, help="Train peft adapters only."),
    click.option("--trust-remote-code", is_flag=True, help="Run the model repository's own code."),
)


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

# Only the commands that train have these. Their values reach them through `run_flags`.
fsdp_optional_flag = click.option(
    "--fsdp-optional", is_flag=True, help="Accept DDP or hand-written parallelism without FSDP."
)
compile_flag = click.option(
    "--compile",
    metavar="[BACKEND]",
    help="Really run torch.compile, against the eager reference; aot_eager by default.",
)

output_flags = flag_group(
    "outputs",
    Outputs,
    click.option("--baseline", type=_FILE, help="Fail if the plan differs from this file."),
    click.option("--update", is_flag=True, help="Write the baseline, if the checks pass."),
    click.option("--json", type=_FILE, help="Write a JSON report."),
    click.option("--markdown", type=_FILE, help="Write a Markdown report."),
    click.option("--html", type=_FILE, help="Write an HTML report."),
)
