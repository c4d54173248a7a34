"""`shardcheck run` on a console script, and on a program that calls a launcher itself."""

import shutil

import pytest

from fixtures.scripts import FOLDER
from shardcheck import BadInput, verify_script

slow = pytest.mark.slow

RECIPE = """\
import os, sys
from toy import Model, adamw, fsdp2, start, train
assert __name__ == "__main__" and open("settings.txt").read() == "from the parent"
print("given", sys.argv[1:], os.environ.get("STAGE"))
start()
model = Model()
early = adamw(model) if "--faulty" in sys.argv else None
train(fsdp2(model), early)
"""
COMMAND = """\
import os, subprocess, sys

def main():
    with open("settings.txt", "x") as file:
        file.write("from the parent")
    how, *flags = sys.argv[1:]
    if how == "call":
        from torch.distributed.run import parse_args, run
        run(parse_args(flags))
    elif how == "subprocess":
        subprocess.run(["torchrun", *flags], env={**os.environ, "STAGE": "sft"}, check=True)
    else:
        os.system(f"STAGE=sft {' '.join(flags)} 2>&1 | tee log")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Installs the command `coach`, and makes a project with a recipe for it."""
    site, folder = tmp_path / "site-packages", tmp_path / "project"
    for new in (site / "coach", site / "coach-1.0.dist-info", folder):
        new.mkdir(parents=True)
    (site / "coach" / "__init__.py").touch()
    (site / "coach" / "cli.py").write_text(COMMAND)
    (site / "coach-1.0.dist-info" / "METADATA").write_text("Name: coach\nVersion: 1.0\n")
    entry_points = "[console_scripts]\ncoach = coach.cli:main\n"
    (site / "coach-1.0.dist-info" / "entry_points.txt").write_text(entry_points)
    shutil.copy(FOLDER / "toy.py", folder)
    (folder / "recipe.py").write_text(RECIPE)
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(folder)
    return folder


@slow
def test_a_console_script_that_calls_torchrun_has_its_recipe_checked(project):
    report = verify_script("coach", ["call", "--nproc_per_node=2", "recipe.py", "-x"], steps=1)

    assert report.ok, str(report)
    assert "given ['-x']" in report.output
    assert not (project / "settings.txt").exists()


@slow
def test_a_fault_in_the_recipe_is_found_at_its_line():
    report = verify_script("coach", ["call", "--nproc_per_node=2", "recipe.py", "--faulty"])

    assert report.verdict == "fail"
    assert report.findings[0].location.file in ("recipe.py", "toy.py")
    assert "optimizer" in report.causes[0]


@slow
@pytest.mark.parametrize("start", ["subprocess", "shell python -m torch.distributed.run"])
def test_a_launcher_in_a_child_program_is_followed_with_its_ranks(start):
    report = verify_script("coach", [*start.split(), "--nproc_per_node", 3, "recipe.py"], steps=1)

    assert (report.verdict, report.world_size) == ("pass", 3), str(report)
    assert "given [] sft" in report.output


@slow
def test_the_users_number_of_ranks_wins_over_the_programs():
    arguments = ["call", "--nproc_per_node=8", "recipe.py"]
    report = verify_script("coach", arguments, world_size=2, steps=1)

    assert (report.verdict, report.world_size) == ("pass", 2)
    assert "The program launches 8 ranks; it is checked on 2." in report.notes


@slow
def test_a_missing_recipe_is_bad_input():
    with pytest.raises(BadInput, match=r"did you mean recipe\.py"):
        verify_script("coach", ["call", "--nproc_per_node=2", "recipy.py"])


def test_a_command_that_is_not_python_is_bad_input():
    with pytest.raises(BadInput, match="sh is not a Python program"):
        verify_script("sh", ["train.sh"])
