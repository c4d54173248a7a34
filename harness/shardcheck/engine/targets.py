"""Where a scenario comes from: described in the caller, and loaded behind the server."""

import functools
import importlib.util
import re
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from shardcheck.errors import BadInput, closest, reason_of
from shardcheck.launch.protocol import announce, current_job
from shardcheck.launch.tracebacks import describe_exception
from shardcheck.options import Options
from shardcheck.patching.user_code import users_modules
from shardcheck.programs.script.launch import LaunchLine
from shardcheck.programs.script.source import ScriptCommand
from shardcheck.scenario import Scenario


@dataclass(frozen=True)
class ScenarioTarget:
    scenario: Scenario
    warm: tuple[str, ...] = ()
    files = ()

    def __post_init__(self) -> None:
        if not isinstance(self.scenario, Scenario):
            kind = type(self.scenario).__name__
            raise BadInput(f"A {kind} is not a Scenario.", "pass a shardcheck.Scenario.")

    def load(self, options: Options) -> Scenario:
        return self.scenario


@dataclass(frozen=True)
class ModelTarget:
    """`--model` and its flags."""

    model: str
    config: Path | None = None
    task: str | None = None
    fsdp: int | None = None
    wrap: Sequence[str] = ()
    min_params: int | None = None
    precision: str | None = None
    lora: bool = False
    trust_remote_code: bool = False
    weights: str | None = None
    lora_rank: int | None = None
    lora_targets: Sequence[str] = ()
    optimizer: str | None = None
    tp: int | None = None
    cp: int | None = None

    @property
    def files(self) -> tuple[Path | None, ...]:
        """Those that describe the target, if they exist."""
        return self.config, Path(self.model, "config.json")

    @property
    def _uses_accelerate(self) -> bool:
        return any(each is not None for each in (self.config, self.tp, self.cp))

    @property
    def warm(self) -> tuple[str, ...]:
        name = "config.scenario" if self._uses_accelerate else "scenarios"
        return (f"shardcheck.hf.{name}",)

    def load(self, options: Options) -> Scenario:
        from shardcheck import hf

        announce("building the scenario")
        given = {name: value for name, value in vars(self).items() if value is not None}
        if self._uses_accelerate:
            return hf.configured_scenario(
                config_path=given.pop("config", None), world_size=options.world_size, **given
            )
        return hf.model_scenario(**given)


@dataclass(frozen=True)
class FileTarget:
    """`FILE.py:NAME`."""

    path: Path
    name: str
    warm: tuple[str, ...] = ()

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)

    @classmethod
    def parse(cls, text: str) -> "FileTarget":
        file, colon, name = text.rpartition(":")
        if not (colon and file and name):
            is_file = text.rstrip(":").endswith(".py")
            raise BadInput(
                f"{text} names no scenario.",
                f"write {text.rstrip(':')}:NAME, where NAME is a Scenario in that file."
                if is_file
                else f"write FILE.py:NAME, or --model {text} for a transformers model.",
            )
        if not Path(file).is_file():
            raise BadInput(f"There is no file {file}.", "check the path before the colon.")
        return cls(Path(file), name)

    def load(self, options: Options) -> Scenario:
        from shardcheck.fake_cuda.cuda_module import show_gpus
        from shardcheck.fake_cuda.gpu_libraries import stand_in_for_missing_libraries
        from shardcheck.launch.gpus import visible_gpus
        from shardcheck.launch.pickling import pickle_as

        announce("building the scenario")
        if not visible_gpus().ids:
            # The file may import a team's GPU code, which asks about the GPU as it is imported.
            show_gpus(options.gpu_name, on_use=lambda: None)
            stand_in_for_missing_libraries(note=lambda text: None)
        path, known = self.path.absolute(), set(sys.modules)
        # Ranks that the spare forks get these functions by running the file, side effects and all.
        for key, function in self._functions.items():
            pickle_as(function, functools.partial(_load_function, path, self.name, key))
        current_job.sources.update(users_modules(but=known))
        return self._scenario

    @property
    def _functions(self) -> dict[str, object]:
        fields = {**vars(self._scenario), **getattr(self._scenario.resume, "__dict__", {})}
        return {name: value for name, value in fields.items() if callable(value)}

    @functools.cached_property
    def _scenario(self) -> Scenario:
        names = vars(self._module())
        if self.name not in names:
            known = [name for name, value in names.items() if isinstance(value, Scenario)]
            guess = closest(self.name, known)
            others = f"choose from {', '.join(known)}." if known else "define it as a Scenario."
            raise BadInput(
                f"{self.path} has no {self.name}.", f"did you mean {guess}?" if guess else others
            )
        found = names[self.name]
        if isinstance(found, types.FunctionType):
            found = self._run(f"{self.name}()", found)
        if not isinstance(found, Scenario):
            raise BadInput(
                f"{self.name} in {self.path} gives a {type(found).__name__}, not a Scenario.",
                "name a shardcheck.Scenario, or a function without arguments that returns one.",
            )
        return replace(found, name=found.name or f"{self.path}:{self.name}")

    def _module(self) -> types.ModuleType:
        path = self.path.resolve()
        root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        name = ".".join(path.with_suffix("").relative_to(root).parts)
        sys.path[:0] = [str(root)]
        sys.path += [str(path.parent), str(Path.cwd())]
        if name in sys.modules:  # The file is named like a module that is in use, as `types.py` is.
            name = re.sub(r"[^.]+$", r"_\g<0>", name)
        loader = SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        self._run(str(self.path), lambda: loader.exec_module(module))
        return module

    def _run(self, what: str, function: Any) -> Any:
        try:
            return function()
        except BadInput:
            raise
        except (Exception, SystemExit) as error:
            location = describe_exception(error)[1]
            raise BadInput(
                f"{what} fails{f' at {location}' if location else ''}: "
                f"{type(error).__name__}: {reason_of(error)}",
                "it must run by itself, before any rank exists; "
                "leave FSDP and process groups to the scenario's functions.",
            ) from None


@dataclass(frozen=True)
class ScriptTarget:
    """A script for a dry run. It has no scenario to load."""

    command: ScriptCommand
    line: LaunchLine = field(default_factory=LaunchLine)
    warm = ("shardcheck.engine.scripts", "shardcheck.plan.script.rank")


Target = ScenarioTarget | ModelTarget | FileTarget
"""A job calls its `load`, once the server has imported the modules that its `warm` names."""

_file_target = functools.cache(FileTarget)


def _load_function(path: Path, name: str, key: str) -> object:
    return _file_target(path, name)._functions[key]
