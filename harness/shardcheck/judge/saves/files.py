"""Puts the files that the ranks wrote together into saves."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from shardcheck.data.checkpoints import Progress, Written
from shardcheck.data.finding import Location
from shardcheck.data.fingerprints import Fingerprint
from shardcheck.data.trace import Trace
from shardcheck.patching.user_code import relative_to_cwd


@dataclass
class Save:
    """Files that one line wrote after one step, and whose names differ only in their numbers.

    So the files of all ranks are one save, and so are the parts of a model that has an index.
    """

    files: dict[str, tuple[int, Written]] = field(default_factory=dict)
    """With the rank that wrote each. Of ranks that overwrite each other, the lowest counts."""
    rivals: list[tuple[int, Written]] = field(default_factory=list)
    """What the other ranks wrote to one of these paths."""

    @property
    def first(self) -> Written:
        return next(iter(self.files.values()))[1]

    @property
    def progress(self) -> Progress:
        return self.first.progress

    @property
    def origin(self) -> tuple[Progress, tuple[Location, ...]]:
        return self.progress, self.first.lines

    @property
    def name(self) -> str:
        return str(relative_to_cwd(Path(self.first.path)))

    @property
    def family(self) -> str:
        return _family(self.first.path)

    @property
    def location(self) -> Location | None:
        return next(iter(self.first.lines), None)

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for rank, _ in self.files.values()})

    @property
    def tensors(self) -> list[tuple[str, Fingerprint]]:
        return [item for _, file in self.files.values() for item in file.tensors.items()]

    @property
    def optimizer(self) -> set[int]:
        return set[int]().union(*(file.optimizer for _, file in self.files.values()))

    @property
    def write_error(self) -> str:
        return max(file.write_error for _, file in self.files.values())

    @property
    def read_error(self) -> str:
        return max(file.read_error for _, file in self.files.values())


def saves_of(trace: Trace) -> list[Save]:
    """In the order of their steps."""
    saves: dict[object, Save] = {}
    for rank in range(trace.world_size):
        for file in trace.whole.of_rank(rank, Written):
            key = file.progress, file.lines, _family(file.path)
            save = saves.setdefault(key, Save())
            if save.files.get(file.path, (rank,))[0] == rank:
                save.files[file.path] = rank, file
            elif not (file.write_error or file.read_error):
                save.rivals.append((rank, file))
    return sorted(saves.values(), key=lambda save: save.progress)


def _family(path: str) -> str:
    return re.sub(r"\d+", "#", Path(path).name)
