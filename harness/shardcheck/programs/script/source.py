"""The script that a user names, checked without running any of it."""

import ast
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from shardcheck.errors import BadInput, closest

_SPAWNERS = frozenset({"spawn", "start_processes"})


class _TooDeep(BadInput):
    """Python's parser gave up on a file."""


@dataclass(frozen=True)
class Script:
    name: str
    """As the user wrote it."""
    file: Path
    module: str | None
    """The module's full name, if it is run as with `python -m`."""
    folder: Path
    """What Python would put first on `sys.path`."""
    imports: frozenset[str]
    """The dotted names that it imports, or that the files beside it import for it."""
    spawns: bool
    """It seems to start its own ranks."""


def find_script(name: str, is_module: bool = False) -> Script:
    module, file = _find_module(name) if is_module else (None, _find_file(name))
    folder = Path.cwd() if is_module else file.resolve().parent
    tree = _parse(file, file.name if is_module else name)
    trees, imports = _read_all(file, tree, folder)
    calls = (node for each in trees for node in ast.walk(each) if isinstance(node, ast.Call))
    spawns = not _SPAWNERS.isdisjoint(map(_called_name, calls))
    return Script(name, file, module, folder, frozenset(imports), spawns)


def _find_file(name: str) -> Path:
    file = Path(name).absolute()
    if file.is_dir():
        raise BadInput(f"{name} is a folder.", "name the script in it, or use `-m` for a package.")
    if not file.is_file():
        guess = closest(file.name, (other.name for other in file.parent.glob("*.py")))
        fix = f"did you mean {Path(name).with_name(guess)}?" if guess else "check the path."
        raise BadInput(f"There is no script {name}.", fix)
    return file


def _find_module(name: str) -> tuple[str, Path]:
    search: Sequence[str] | None = [str(Path.cwd()), *sys.path]
    for part in [*name.split("."), "__main__"]:
        spec = PathFinder.find_spec(part, search) if search and part.isidentifier() else None
        if spec is None:
            break
        search = spec.submodule_search_locations and list(spec.submodule_search_locations)
        if search is None and spec.origin and part in (name.rpartition(".")[2], "__main__"):
            is_package = part == "__main__" and not name.endswith(part)
            return f"{name}.__main__" if is_package else name, Path(spec.origin)
    raise BadInput(
        f"There is no module {name} to run.",
        "run from the folder that holds it, or install it. A package needs a __main__.py.",
    )


def _parse(file: Path, name: str) -> ast.Module:
    try:
        source = file.read_bytes()
        # From the source, as Python does it: compiling a tree allows less depth.
        compile(source, name, "exec", dont_inherit=True)
        return ast.parse(source, name)
    except (RecursionError, MemoryError):
        raise _TooDeep(
            f"{name} is nested too deeply, or is too large, for Python to parse.",
            "split its longest expression or chain of `elif` into several statements.",
        ) from None
    except OSError as error:
        raise BadInput(f"{name} cannot be read: {error.strerror}.", "check its access.") from None
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None)
        raise BadInput(
            f"{name}{f':{line}' if line else ''} has a syntax error: {error.args[0]}.",
            "correct it. shardcheck runs Python scripts, not the shell scripts that launch them.",
        ) from None


def _called_name(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def _read_all(file: Path, tree: ast.Module, folder: Path) -> tuple[list[ast.Module], set[str]]:
    """The script and the files of its project that it imports, and the other names they import."""
    pending, seen = [(file, tree)], {file}
    foreign = set()
    for importer, parsed in pending:
        for level, name in _imported_names(parsed):
            start = importer.parents[min(level, len(importer.parents)) - 1] if level else folder
            files = set(_local_files(name, start))
            if not (files or level):
                foreign.add(name)
            for other in files - seen:
                seen.add(other)
                try:
                    pending.append((other, _parse(other, other.name)))
                except _TooDeep:
                    raise  # The run would show a bare MemoryError, which names no file.
                except BadInput:
                    continue  # It may never be imported; if it is, the run says what is wrong.
    return [parsed for _, parsed in pending], foreign


def _imported_names(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Each with its number of leading dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            yield from ((node.level, prefix + alias.name) for alias in node.names)


def _local_files(name: str, folder: Path) -> Iterator[Path]:
    for part in name.split("."):
        folder /= part
        yield from filter(Path.is_file, (folder.with_suffix(".py"), folder / "__init__.py"))


@dataclass(frozen=True)
class ScriptCommand:
    """What a user would hand to `torchrun` or `accelerate launch`."""

    script: Script
    arguments: tuple[str, ...] = ()
    config: str | None = None
    shrink: bool = False
