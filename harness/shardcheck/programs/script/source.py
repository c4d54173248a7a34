"""Finds the script that a user names, and reads its imports without running any of it."""

import ast
import importlib.metadata
import importlib.util
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from shardcheck.errors import BadInput, closest
from shardcheck.programs.script.launch import Launch

_SPAWNERS = frozenset({"spawn", "start_processes"})
_TORCHRUN = "torch.distributed.run"
_SLURM_RANKS = frozenset({"SLURM_PROCID", "SLURM_LOCALID"})


class _TooDeep(BadInput):
    """Python's parser gave up on a file."""


@dataclass(frozen=True)
class Script:
    """What is known of a script from its source."""

    name: str
    """As the user wrote it."""
    file: Path
    module: str | None
    """The module's full name, if it is run as with `python -m`."""
    folder: Path
    """What Python would put first on `sys.path`."""
    imports: frozenset[str]
    """The dotted names from outside the project that the script or its own modules import."""
    spawns: bool
    """Whether the script seems to start its own ranks, with `mp.spawn` or torchrun."""
    takes_rank_from_slurm: bool = False
    """Its source reads Slurm's variable for the rank, and not torchrun's."""
    function: str | None = None
    """For a console script, what it calls in `module`."""

    @property
    def own_code(self) -> Path:
        """The top-level package of `module`, if it has one; otherwise the file."""
        if self.module is None:
            return self.file
        package = _import_root(self.module, self.file) / self.module.partition(".")[0]
        return package if self.file.is_relative_to(package) else self.file


@dataclass(frozen=True)
class ScriptCommand:
    """What a user would hand to `torchrun` or `accelerate launch`."""

    script: Script
    arguments: tuple[str, ...] = ()
    config: str | None = None
    shrink: bool = False
    shrink_set: Mapping[str, object] = field(default_factory=dict)
    launch: Launch = field(default_factory=Launch)

    def arguments_of(self, local_rank: int) -> tuple[str, ...]:
        if self.launch.passes_local_rank:
            return f"--local-rank={local_rank}", *self.arguments
        return self.arguments


def find_script(name: str, is_module: bool = False) -> Script:
    """`name` is a module's, a file's, or that of a Python program on the PATH."""
    module = function = None
    is_command = not (is_module or "/" in name or Path(name).is_file())
    entries = importlib.metadata.entry_points(group="console_scripts") if is_command else None
    if entries is not None and name in entries.names:
        module, function = entries[name].module, entries[name].attr
        file, folder = _find_installed(module), Path(sysconfig.get_path("scripts"))
    elif is_module:
        (module, file), folder = _find_module(name), Path.cwd()
    else:
        file = (_find_program(name) if is_command else None) or _find_file(name)
        folder = file.resolve().parent
    roots = {module.partition(".")[0]: _import_root(module, file)} if module and function else {}
    trees, imports = _read_all(file, _parse(file, file.name if module else name), folder, roots)
    strings = set().union(*map(_strings_read, trees))
    launches = "torchrun" in strings or any(each.startswith(_TORCHRUN) for each in imports)
    spawns = launches or any(map(_calls_spawn, trees))
    slurm = "RANK" not in strings and not _SLURM_RANKS.isdisjoint(strings)
    return Script(name, file, module, folder, frozenset(imports), spawns, slurm, function)


def _import_root(module: str, file: Path) -> Path:
    """The folder that holds the module's top-level package."""
    return file.parents[module.count(".") + (file.name == "__init__.py")]


def _find_program(name: str) -> Path | None:
    if (found := shutil.which(name)) is None:
        return None
    with Path(found).open("rb") as file:
        if not (file.read(2) == b"#!" and b"python" in file.readline()):
            raise BadInput(
                f"{found} is not a Python program.",
                "name the Python script that it starts, with that script's arguments.",
            )
    return Path(found).absolute()


def _find_file(name: str) -> Path:
    file = Path(name).absolute()
    if file.is_dir():
        raise BadInput(f"{name} is a folder.", "name the script in it, or use `-m` for a package.")
    if not file.is_file():
        guess = closest(file.name, (other.name for other in file.parent.glob("*.py")))
        fix = f"did you mean {Path(name).with_name(guess)}?" if guess else "check the path."
        raise BadInput(f"There is no script {name}.", fix)
    return file


def _find_installed(module: str) -> Path:
    """The file that importing `module` would run last. Nothing is imported."""
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)  # It also knows the finders of editable installs.
    for part in parts:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec is None or spec.origin is None:
        raise BadInput(f"The command's module, {module}, is missing.", "install its package again.")
    return Path(spec.origin)


def _find_module(name: str) -> tuple[str, Path]:
    """The full name and the file of what `python -m name` would run. Nothing is imported."""
    search: Sequence[str] | None = [str(Path.cwd()), *sys.path]
    # Descend through the packages. If `name` itself is a package, its `__main__` is run.
    for part in [*name.split("."), "__main__"]:
        if not search or not part.isidentifier():
            break
        spec = PathFinder.find_spec(part, search)
        if spec is None:
            break
        search = spec.submodule_search_locations and list(spec.submodule_search_locations)
        is_last = part in (name.rpartition(".")[2], "__main__")
        if search is None and spec.origin and is_last:
            is_package = part == "__main__" and not name.endswith(part)
            return f"{name}.__main__" if is_package else name, Path(spec.origin)
    raise BadInput(
        f"There is no module {name} to run.",
        "run from the folder that holds it, or install it. A package needs a __main__.py.",
    )


def _parse(file: Path, name: str) -> ast.Module:
    try:
        source = file.read_bytes()
        # `compile` finds errors that `ast.parse` does not. It gets the source, as when Python runs
        # a file, because compiling an AST hits the recursion limit sooner.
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
        where = f"{name}:{line}" if line else name
        raise BadInput(
            f"{where} has a syntax error: {error.args[0]}.",
            "correct it. shardcheck runs Python scripts, not the shell scripts that launch them.",
        ) from None


def _calls_spawn(tree: ast.Module) -> bool:
    called = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    # `mp.spawn` is an `ast.Attribute`, and a bare `spawn` is an `ast.Name`.
    names = {getattr(each, "attr", None) or getattr(each, "id", None) for each in called}
    return not _SPAWNERS.isdisjoint(names)


def _strings_read(tree: ast.Module) -> set[str]:
    """The string constants, but for keys that are assigned to, as in `os.environ["RANK"] = 0`."""
    nodes = list(ast.walk(tree))
    subscripts = [node for node in nodes if isinstance(node, ast.Subscript)]
    assigned = {node.slice for node in subscripts if isinstance(node.ctx, ast.Store)}
    constants = [node for node in nodes if isinstance(node, ast.Constant) and node not in assigned]
    return {node.value for node in constants if isinstance(node.value, str)}


def _read_all(
    file: Path, tree: ast.Module, folder: Path, roots: Mapping[str, Path]
) -> tuple[list[ast.Module], set[str]]:
    """Follows the script's imports through its project: `folder`, and the packages in `roots`.

    Returns the AST of each file that is reached, and the imported names that are not the project's.
    """
    pending, seen = [(file, tree)], {file}
    foreign = set()
    for importer, parsed in pending:  # The loop appends to `pending`.
        for level, name in _imported_names(parsed):
            # A relative import starts `level` folders up, but no higher than the root.
            start = roots.get(name.partition(".")[0], folder)
            if level:
                start = importer.parents[min(level, len(importer.parents)) - 1]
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
                    continue  # The script may never import this file. If it does, the run fails.
    return [parsed for _, parsed in pending], foreign


def _imported_names(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Yields the level (the number of leading dots) and the dotted name of each import."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            yield from ((node.level, prefix + alias.name) for alias in node.names)


def _local_files(name: str, folder: Path) -> Iterator[Path]:
    """The files under `folder` that importing the dotted `name` would run."""
    for part in name.split("."):
        folder /= part
        yield from filter(Path.is_file, (folder.with_suffix(".py"), folder / "__init__.py"))
