"""Runs a script as Python runs its main module."""

import importlib.util
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from shardcheck.patching.user_code import claim_for_user
from shardcheck.programs.script.source import Script, ScriptCommand


def run_as_main(command: ScriptCommand) -> None:
    """Does in this process what `python script.py`, `python -m` or a console script would."""
    script, arguments = command.script, command.arguments_of(int(os.environ["LOCAL_RANK"]))
    sys.argv[:] = [_program_name(script), *arguments]
    sys.path.insert(0, str(script.folder))
    _forget_shadowed_modules(script.folder)
    # Under `-m a.b.c` the whole package `a` counts as the user's code, even if it is installed.
    claim_for_user(script.own_code)
    try:
        if script.function:
            _call_entry_point(script)
        _execute(script, "__main__")
    except SystemExit as request:
        if request.code not in (None, 0):
            raise


def import_as_spawned_child(script: Script) -> None:
    """Imports the script again as a spawned child does, which skips `if __name__ == "__main__"`."""
    if not script.function:
        _execute(script, "__mp_main__")


def _program_name(script: Script) -> str:
    if script.function:
        return str(script.folder / script.name)
    return str(script.file) if script.module or not Path(script.name).is_file() else script.name


def _call_entry_point(script: Script) -> NoReturn:
    sys.modules["__main__"] = main = ModuleType("__main__")
    main.__file__ = sys.argv[0]
    sys.exit(pkgutil.resolve_name(f"{script.module}:{script.function}")())


def _forget_shadowed_modules(folder: Path) -> None:
    """Unloads each preloaded library that a module in `folder` shadows, such as `datasets.py`."""
    own = {module.name for module in pkgutil.iter_modules([str(folder)])}
    for package in (own & sys.modules.keys()) - sys.stdlib_module_names - {"__main__"}:
        file = Path(getattr(sys.modules[package], "__file__", None) or "")
        if folder not in file.parents[:2]:  # It is neither folder/x.py nor folder/x/__init__.py.
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]


def _execute(script: Script, name: str) -> None:
    module = ModuleType(name)
    module.__file__ = str(script.file)
    if script.module:
        module.__spec__ = importlib.util.find_spec(script.module)
        module.__package__ = script.module.rpartition(".")[0]
    sys.modules["__main__"] = sys.modules[name] = module
    code = compile(script.file.read_bytes(), script.file, "exec", dont_inherit=True)
    exec(code, vars(module))
