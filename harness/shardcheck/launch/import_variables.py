"""Learns which environment variables the libraries that are imported ahead of a script have read.

[Note: Variables that are read on import]
A script may set HF_HOME on its first line, and expects its own `import transformers` to see it.
But the warm server has imported that library long before. So the server notes each variable that is
read during an import. A rank whose script changes such a variable in time gives up with
`ImportAgain`, and the caller runs the job again on a server that was started with the new value.
Other scripts pay nothing.
"""

import os
import sys
from collections.abc import Mapping

from shardcheck.data.libraries import LIBRARIES
from shardcheck.errors import BadInput
from shardcheck.patching import Function, caller, patch
from shardcheck.patching.user_code import module_of, stack

Variables = Mapping[str, str | None]
"""None stands for a variable that is not set."""

FORK_SAFETY = {
    # A thread pool does not survive a fork.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}
"""Every process behind the caller has these, whatever the user or a script sets."""

_readers: dict[str, set[str]] = {}


class ImportAgain(BadInput):
    """The job must be repeated with libraries that were imported under these variables."""

    variables: Variables


def note_reads_on_import() -> None:
    def read(real: Function, environment: object, name: str) -> object:
        # Whoever walks through the whole environment is not after any one variable.
        if caller(sys._getframe()).f_code.co_name not in ("__iter__", "copy"):
            importing = (frame for frame in stack() if frame.f_code.co_name == "<module>")
            module = next(map(module_of, importing), "__main__")
            if module != "__main__":
                _readers.setdefault(name, set()).add(module.partition(".")[0])
        return real(environment, name)

    patch(type(os.environ), "__getitem__", read)


def readers_so_far() -> Mapping[str, frozenset[str]]:
    """The packages that have read each variable from Python while they were imported."""
    return {name: frozenset(packages) for name, packages in _readers.items()}


def declared_readers(name: str) -> set[str]:
    """The libraries that declare the variable. Reads by native code cannot be observed."""
    return {each.package for each in LIBRARIES.values() if name.startswith(each.read_at_import)}


def with_variables(environment: Mapping[str, str], variables: Variables) -> dict[str, str]:
    merged = {**environment, **variables}
    return {name: value for name, value in merged.items() if value is not None}
