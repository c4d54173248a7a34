"""The overlay behaves as the file system does, and leaves the file system alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures.scripts import random_file_operations
from fixtures.scripts.trees import snapshot
from shardcheck.programs.script.files import landlock
from shardcheck.programs.script.files.overlay import Overlay

WRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


def plant(folder):
    (folder / "out" / "b").mkdir(parents=True)
    for name in ("a", "out/a", "out/b/a"):
        (folder / name).write_text(f"real {name}")
    (folder / "to_a").symlink_to("a")
    (folder / "to_out").symlink_to("out")
    (folder / "out" / "to_a").symlink_to("b/../a")
    (folder / "nowhere").symlink_to("b")


def transcript(*folders):
    command = [sys.executable, random_file_operations.__file__, *folders]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


@pytest.mark.parametrize("sequences", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_random_operations_see_what_they_would_really_see_and_change_nothing(tmp_path, sequences):
    for side in ("plain", "covered"):
        for seed in range(sequences):
            plant(tmp_path / side / str(seed))
    before = snapshot(tmp_path / "covered")

    covered = transcript(tmp_path / "covered", tmp_path / "scratch")
    plain = transcript(tmp_path / "plain")

    assert snapshot(tmp_path / "covered") == before
    assert len(plain) == sequences * random_file_operations.OPERATIONS
    for ours, real in zip(covered, plain, strict=True):
        assert ours == real


@pytest.fixture
def real(tmp_path):
    plant(tmp_path / "real")
    before = snapshot(tmp_path / "real")
    yield tmp_path / "real"
    assert snapshot(tmp_path / "real") == before


def overlay_of(tmp_path, run):
    return Overlay(tmp_path / "own" / run, tmp_path / "own", is_shared=lambda place: False)


def write(overlay, path, text):
    with os.fdopen(overlay.open(path, WRITE), "w") as file:
        file.write(text)


def read(overlay, path):
    return Path(overlay.view.find(path).source).read_text()


def test_ranks_of_one_run_share_their_changes_and_the_other_run_sees_none(tmp_path, real):
    first, second, other = (overlay_of(tmp_path, run) for run in ("fsdp", "fsdp", "reference"))
    write(first, real / "a", "new")
    first.remove(real / "out" / "a", None, folder=False)

    assert read(second, real / "a") == "new"
    assert not second.view.find(real / "out" / "a").mode
    assert read(other, real / "a") == "real a"
    assert read(other, real / "out" / "a") == "real out/a"


def test_no_link_leads_a_write_to_a_real_file(tmp_path, real):
    overlay = overlay_of(tmp_path, "fsdp")
    own = tmp_path / "own"
    (own / "soft").symlink_to(real / "a")
    overlay.link(overlay.view.find(real / "out" / "a"), own / "hard", None)

    write(overlay, own / "soft", "through a symbolic link")
    write(overlay, own / "hard", "through a hard link")

    assert read(overlay, real / "a") == "through a symbolic link"
    assert read(overlay, real / "out" / "a") == "through a hard link"


def test_a_real_file_that_is_moved_to_a_temporary_folder_stays(tmp_path, real):
    overlay = overlay_of(tmp_path, "fsdp")
    overlay.rename(real / "out", tmp_path / "own" / "old", None, None)

    assert read(overlay, tmp_path / "own" / "old" / "b" / "a") == "real out/b/a"
    assert not overlay.view.find(real / "out").mode


@pytest.mark.skipif(not landlock.is_available(), reason="needs Linux 6.2 with Landlock")
def test_the_kernel_refuses_what_a_child_program_would_change(tmp_path, real):
    (tmp_path / "own").mkdir()
    code = (
        "import os;"
        "from shardcheck.programs.script.files.landlock import allow_writes_only_under as allow;"
        "allow(['../own']); os.system('rm -r out; mv a b; echo > a; touch new ../own/allowed')"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=real, capture_output=True, text=True)

    assert "Permission denied" in result.stderr
    assert (tmp_path / "own" / "allowed").exists()


def run_covered(tmp_path, real, name, code):
    """Runs `code` under an overlay, with `name` open for reading as `fd`."""
    start = (
        "import os, sys; from pathlib import Path\n"
        "from shardcheck.programs.script.files.overlay import Overlay\n"
        "from shardcheck.programs.script.files.redirect import redirect_files\n"
        "own, name = Path(sys.argv[1]), sys.argv[2]\n"
        "redirect_files(Overlay(own / 'layer', own, is_shared=lambda place: False))\n"
        "fd = os.open(name, os.O_RDONLY)\n"
    )
    command = [sys.executable, "-c", start + code, tmp_path / "own", name]
    result = subprocess.run(command, cwd=real, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("name", ["a", "out"])
def test_a_descriptor_that_reads_a_real_file_does_not_change_it(tmp_path, real, name):
    # Any change to a file's mode, owner, times or attributes moves this time.
    changed = (real / name).stat().st_ctime_ns
    code = (
        "os.fchmod(fd, 0o700); os.chmod(fd, 0o750); os.utime(fd, (1, 2))\n"
        "os.fchown(fd, os.getuid(), -1); os.chown(fd, os.getuid(), -1)\n"
        "print(oct(os.stat('a').st_mode), os.stat('a').st_mtime)"
    )
    seen = run_covered(tmp_path, real, name, code)

    assert (real / name).stat().st_ctime_ns == changed
    assert (seen == ["0o100750", "2.0"]) == (name == "a")


@pytest.mark.parametrize("name", ["a", "out"])
def test_nor_its_extended_attributes(tmp_path, real, name):
    try:
        os.setxattr(real / name, "user.kept", b"1")
    except (AttributeError, OSError):
        pytest.skip("needs extended attributes")
    code = "os.setxattr(fd, 'user.new', b'2'); os.removexattr(fd, 'user.kept')"
    run_covered(tmp_path, real, name, code)

    assert [each for each in os.listxattr(real / name) if "user." in each] == ["user.kept"]


def test_a_descriptor_does_not_change_the_file_that_took_its_name(tmp_path, real):
    code = (
        "os.remove(name); new = os.open(name, os.O_WRONLY | os.O_CREAT)\n"
        "os.fchmod(new, 0o640); os.fchmod(fd, 0o700); os.fchmod(os.pipe()[0], 0o600)\n"
        "print(oct(os.stat(name).st_mode))"
    )
    assert run_covered(tmp_path, real, "a", code) == ["0o100640"]
