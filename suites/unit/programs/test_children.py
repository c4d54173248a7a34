"""A script's shell commands do under the overlay what they would really do, and change no file."""

import subprocess
import sys

import pytest

from fixtures.scripts.trees import snapshot
from shardcheck.programs.script.files.children import located

slow = pytest.mark.slow

PROGRAM = """\
import os, subprocess, sys
from pathlib import Path

if len(sys.argv) > 2:
    from shardcheck.programs.script.files.protect import protect_files
    protect_files(Path(sys.argv[2], "layer"), Path(sys.argv[2]))
print(eval(sys.argv[1]), flush=True)
for path in sorted(Path().rglob("*")):
    print(path, path.is_symlink(), path.is_file() and path.read_text())
"""


def transcript(folder, call, *scratch):
    (folder / "out" / "b").mkdir(parents=True)
    for name in ("a", "out/a", "out/b/a"):
        (folder / name).write_text(f"real {name}")
    (folder / "to_out").symlink_to("out")
    before = snapshot(folder)
    command = [sys.executable, "-c", PROGRAM, call, *scratch]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout, snapshot(folder) == before


def system(line, marks=slow):
    return pytest.param(f"os.system({line!r}) == 0", marks=marks, id=line)


@pytest.mark.parametrize(
    "call",
    [
        system("mkdir -p run/1 && cp a run/1 && rm -r out && echo 'x > y' >> a", marks=()),
        system("cp -r out new; cp -r out/. new/b; mv new/a out/b/a moved 2>/dev/null; mv a out"),
        system('d="a b"; mkdir "$d" && cd "$d" && echo 1 > log && touch ../t; cat log ../a'),
        system("echo 1 | tee one a; tr 1 2 < one > two; ln -sfn out/b to_out; rm -f none"),
        system("touch new1 new2; rm new*; rm to_out; rmdir out || mkdir out || rm out"),
        system("echo 1 > no/folder"),
        pytest.param("subprocess.call(['mv', 'out', 'gone'])", marks=slow),
        pytest.param("subprocess.call(['bash', '-c', 'echo 1 &> a'], env={})", marks=slow),
        pytest.param("os.mkdir('n'), subprocess.call('echo >a', shell=True, cwd='n')", marks=slow),
    ],
)
def test_a_command_has_its_real_effect_on_the_overlay_alone(tmp_path, call):
    seen, is_unchanged = transcript(tmp_path / "covered", call, tmp_path / "scratch")

    assert seen == transcript(tmp_path / "plain", call)[0]
    assert is_unchanged


@pytest.mark.parametrize(
    "line",
    [
        "echo '>a' \">b\" \\>c",
        "x 2>&1 >/dev/null",
        "echo $((2 > 1))",
        "cat <<E\n>a\nE",
        "echo cd a",
    ],
)
def test_what_is_no_redirection_to_a_file_is_left_alone(line):
    assert located(line) == line
