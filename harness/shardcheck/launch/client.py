"""Runs a job in a fresh fork of this process's warm server."""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar, cast

from shardcheck.data.libraries import LIBRARIES
from shardcheck.errors import BadInput, InternalError
from shardcheck.launch.import_variables import FORK_SAFETY, ImportAgain, Variables, with_variables
from shardcheck.launch.isolation import await_answer
from shardcheck.launch.pickling import Deferred, dumps
from shardcheck.launch.processes import kill_group
from shardcheck.launch.protocol import Answer, Job, Request, TouchedDriver, imported_libraries
from shardcheck.launch.scratch import remove_scratch
from shardcheck.launch.server import serve

T = TypeVar("T")

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1));"
    f"from {serve.__module__} import serve; serve(int(sys.argv.pop(1)))"
)
_ALWAYS_WARM = ("torch", "torch._dynamo")
_ROOM_NEEDED = 1 << 16
# For tensors that are too small for torch's own huge pages. glibc reads it as a program starts.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_MOST_REMEMBERED = 2048
# The packages whose import has initialised the CUDA driver in an earlier server.
_never_warm: set[str] = set()


class _Server:
    """The caller's handle on the warm server."""

    def __init__(self, variables: Variables) -> None:
        self.owner = os.getpid()
        self.settings, self.variables = _import_settings(), dict(variables)
        self.wanted = dict.fromkeys(_ALWAYS_WARM)
        self._sent: set[str] = set()
        self._socket, theirs = socket.socketpair()
        self._control = Connection(os.dup(self._socket.fileno()))
        with _needing_space():
            self.log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, json.dumps(_path()), str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self.log,
                # With the last variable, an import that asks for GPUs leaves the driver alone. Jobs
                # do not get it: NVML also counts GPUs that do not work.
                env=_HUGE_PAGES | _environment(variables) | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                # Ctrl-C must reach only the caller, which then ends the job in good order.
                start_new_session=True,
            )

    def run(self, request: Request, on_progress: Callable[[str], None]) -> Answer:
        with _needing_space():
            # A full disk should be named now, and not when the ranks fail to meet through a file.
            self.log.write(bytes(_ROOM_NEEDED))
            self.log.write(b"\n")  # The first write may be cut short without an error.
        self.log.truncate(0)
        ours, theirs = socket.socketpair()
        with Connection(ours.detach()) as channel:
            with theirs:
                pid, scratch = self._start_job(theirs.fileno())
            try:
                with contextlib.suppress(ConnectionError):  # The job's death is reported below.
                    channel.send(request)
                answer = await_answer(channel, on_progress)
            finally:
                status = self._end_job(pid, scratch)
        if answer is None and status == -signal.SIGKILL:
            raise BadInput(
                "The check was killed, most likely for running out of memory.",
                "use a smaller model, and build it inside the scenario's functions.",
            )
        if answer is None:
            raise InternalError(f"The job ended with status {status}.\n{self._end_of_log()}")
        self.wanted.update(dict.fromkeys(answer.imported))
        return answer

    def _start_job(self, channel: int) -> tuple[int, Path]:
        try:
            new = [name for name in self.wanted if name not in self._sent]
            self._control.send(list(filter(_may_warm, new)))
            self._sent.update(self.wanted)
            socket.send_fds(self._socket, [b"j"], [channel])
            job: tuple[int, Path] | TouchedDriver = self._control.recv()
        except (EOFError, OSError):
            self.stop()
            raise _ServerGone(f"The warm server ended.\n{self._end_of_log()}") from None
        except BaseException:
            self.stop()
            raise
        if isinstance(job, TouchedDriver):
            _never_warm.add(_subpackage(job.module))
            self.stop()
            raise _ServerGone(f"Importing {job.module} initialises the CUDA driver.")
        return job

    def _end_job(self, pid: int, scratch: Path) -> int | None:
        try:
            self._control.send(None)
            return int(self._control.recv())
        except (EOFError, OSError):
            kill_group(pid)
            remove_scratch(scratch)
            self.stop()
            return None
        except BaseException:
            self.stop()
            raise

    def _end_of_log(self) -> str:
        self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - 4000))
        return bytes(self.log.read()).decode(errors="replace")

    def is_usable(self, variables: Variables) -> bool:
        is_alive = self.owner == os.getpid() and self.process.poll() is None
        return is_alive and (self.settings, self.variables) == (_import_settings(), variables)

    def stop(self) -> None:
        self._control.close()
        self._socket.close()
        try:
            self.process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class _ServerGone(InternalError):
    """The server ended before it started the job, so another one may be tried."""


_servers: dict[bool, _Server] = {}
"""The ordinary server, and under True one for the variables that the latest script has set."""
_remembered: dict[str, bytes] = {}
_one_job_at_a_time = threading.Lock()


def run_job(job: Job[T], on_progress: Callable[[str], None] | None = None) -> T:
    """The job gets this process's environment, working directory and `sys.path`."""
    pickled, variables = dumps(Deferred(job)), dict[str, str | None]()
    modules = dict.fromkeys((*job.warm, *imported_libraries()))
    while True:
        replaced = {name: os.environ.get(name) for name in variables}
        request = Request(
            pickled, _environment(variables), str(Path.cwd()), _path(), replaced, _remembered
        )
        with _one_job_at_a_time:
            answer = _run_on_any_server(
                request, modules, variables, on_progress or (lambda text: None)
            )
        _remembered.clear()
        _remembered.update(list(answer.remembered.items())[-_MOST_REMEMBERED:])
        if not isinstance(answer.error, ImportAgain):
            return cast(T, answer.result())
        variables.update(answer.error.variables)  # See [Note: Variables that are read on import].


def _run_on_any_server(
    request: Request,
    modules: dict[str, None],
    variables: Variables,
    on_progress: Callable[[str], None],
) -> Answer:
    """Tries again after each import that touches the driver, and once after a server's crash."""
    has_died = False
    while True:
        excluded = len(_never_warm)
        try:
            return _ready_server(modules, variables).run(request, on_progress)
        except _ServerGone:
            if has_died and len(_never_warm) == excluded:
                raise
            has_died = len(_never_warm) == excluded


def _may_warm(module: str) -> bool:
    # If importing torch itself touches the driver, nothing can be warmed.
    return _never_warm.isdisjoint({"torch", _subpackage(module)})


def _subpackage(module: str) -> str:
    """What to leave out for a module that touches the driver, since each new server is slow."""
    return ".".join(module.split(".")[:2])


def _environment(variables: Variables | None = None) -> dict[str, str]:
    environment = with_variables(os.environ, variables or {}) | FORK_SAFETY
    # With huge pages for its large tensors, torch spends far less time in page faults.
    environment.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if sys.platform == "darwin":
        # With no proxy variable, HTTP clients ask the system's settings, which crashes a fork.
        proxies = urllib.request.getproxies() or {"no": "*"}
        for scheme, address in proxies.items():
            environment.setdefault(f"{scheme}_proxy", address)
    return environment


def _ready_server(modules: dict[str, None], variables: Variables) -> _Server:
    key = bool(variables)
    if key in _servers and not _servers[key].is_usable(variables):
        _stop(_servers.pop(key))
    if key not in _servers:
        _servers[key] = _Server(variables)
    _servers[key].wanted.update(modules)
    return _servers[key]


@atexit.register
def stop_server() -> None:
    while _servers:
        _stop(_servers.popitem()[1])


def _stop(server: _Server) -> None:
    # A fork of the caller inherits the handle, and must leave its parent's server alone.
    if server.owner == os.getpid():
        server.stop()
        server.log.close()


@contextlib.contextmanager
def _needing_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(
            f"No temporary file can be written: {error.strerror}.",
            "free some space, or set TMPDIR.",
        ) from None


def _import_settings() -> dict[str, str]:
    """The variables that libraries read on import. A change in them needs a new server."""
    prefixes: tuple[str, ...] = ("TMPDIR", "XDG_")
    for library in LIBRARIES.values():
        prefixes += library.read_at_import
    # torch sets this one in whichever process imports its compiler.
    names = set(os.environ) - {"TORCHINDUCTOR_CACHE_DIR"}
    return {name: os.environ[name] for name in names if name.startswith(prefixes)}


def _path() -> list[str]:
    return [os.fspath(entry) for entry in sys.path]
