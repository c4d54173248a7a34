"""What a script starts or allocates outside its ranks is gone when the check ends."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from fixtures.scripts import FOLDER
from shardcheck import verify_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /dev/shm")


def check(tmp_path, prelude):
    """Runs `prelude`, and then a correct loop. A rank tells the test something by printing it."""
    script = tmp_path / "train.py"
    script.write_text(
        f"import os, sys, runpy, torch\n{prelude}\nsys.path.insert(0, {str(FOLDER)!r})\n"
        f"runpy.run_path({str(FOLDER / 'correct.py')!r}, run_name='__main__')\n"
    )
    report = verify_script(script, ["plain"], steps=1, timeout=60)
    assert report.ok, str(report)
    return report.output.split()


def test_a_daemon_is_ended(tmp_path):
    daemon = "os.popen('setsid sleep 600 >&- 2>&- & echo $!').read()"
    pid = int(check(tmp_path, f"print({daemon})")[0])
    assert not psutil.pid_exists(pid)


@pytest.mark.slow
def test_both_runs_create_a_named_segment_which_is_then_removed(tmp_path):
    name = f"samples-{os.getpid()}"
    prelude = (
        "from multiprocessing.shared_memory import SharedMemory\n"
        f"name = '{name}' + os.environ['RANK']\n"
        "kept = SharedMemory(name, create=True, size=8)\n"
        "kept.buf[0] = 7\n"
        "attached = SharedMemory(name)\n"
        "assert attached.buf[0] == 7\n"
        "print(os.readlink(f'/proc/self/fd/{kept._fd}'))"
    )
    segment = Path(check(tmp_path, prelude)[0])
    assert segment.parent == Path("/dev/shm")
    assert not segment.exists()


@pytest.mark.slow
def test_torchs_shared_files_are_removed(tmp_path):
    prelude = (
        "torch.multiprocessing.set_sharing_strategy('file_system')\n"
        "kept = torch.ones(4).share_memory_()\n"
        "print(os.getpid())"
    )
    pid = check(tmp_path, prelude)[0]
    assert not list(Path("/dev/shm").glob(f"torch_{pid}_*"))


@pytest.mark.slow
def test_data_loader_workers_run_under_a_long_tmpdir(tmp_path, monkeypatch):
    temporary = tmp_path / ("t" * 60)
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    prelude = (
        "list(torch.utils.data.DataLoader(torch.ones(4, 2), num_workers=1))\n"
        "print(os.environ['TMPDIR'])"
    )
    link = Path(*Path(check(tmp_path, prelude)[0]).parts[:3])
    assert not os.path.lexists(link)
    assert not list(temporary.glob("shardcheck*"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_module_that_is_compiled_into_a_cache_loads_as_tritons_do(tmp_path):
    (tmp_path / "kernel.c").write_text(
        '#include <Python.h>\nstatic PyModuleDef module = {PyModuleDef_HEAD_INIT, "kernel"};\n'
        "PyMODINIT_FUNC PyInit_kernel(void) { return PyModule_Create(&module); }\n"
    )
    build = (
        "cc",
        "-shared",
        "-fPIC",
        f"-I{sysconfig.get_path('include')}",
        "-o",
        "built",
        "kernel.c",
    )
    subprocess.run(build, cwd=tmp_path, check=True)
    prelude = (
        "import ctypes, importlib.util as util, shutil\n"
        f"cached = shutil.copy('{tmp_path}/built', '{tmp_path}/' + os.environ['RANK'] + '.so')\n"
        "print(util.module_from_spec(util.spec_from_file_location('kernel', cached)).__name__)\n"
        "ctypes.CDLL(cached).PyInit_kernel"
    )
    assert check(tmp_path, prelude)[0] == "kernel"
    assert not list(tmp_path.glob("*.so"))
