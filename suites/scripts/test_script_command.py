"""`shardcheck run` and `verify_script`: what they take, and what they leave alone."""

import json
import select
import shutil
import socket

import pytest

from fixtures.scripts import FOLDER
from fixtures.scripts.trees import snapshot
from shardcheck import BadInput, api, verify_script
from shardcheck.programs.script.source import find_script

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder


def test_a_checkpoint_and_an_output_folder_are_unchanged(project, monkeypatch):
    import torch

    torch.save("precious", "checkpoint.pt")
    for name in ("step-1/weights.pt", "step-2/weights.pt", "model.safetensors", "log.txt"):
        (file := project / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("precious")
    (project / "latest").symlink_to("out/step-2")
    before = snapshot(project)
    monkeypatch.setattr(api, "observers", [(seen := []).append])

    report = verify_script(FOLDER / "overwrites.py", steps=1)

    assert report.ok, str(report)
    assert snapshot(project) == before
    assert seen == [report]


@slow
def test_a_download_cache_is_shared_but_its_models_are_safe(project, tmp_path, monkeypatch):
    (model := tmp_path / "cache" / "models--a" / "snapshots" / "1").mkdir(parents=True)
    (model / "config.json").write_text("precious")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    (project / "train.py").write_text(
        "import os, torch\n"
        "os.chdir(os.environ['HF_HUB_CACHE'])\n"
        "open(f'download-{os.getpid()}', 'w').close()\n"
        "open('models--a/snapshots/1/config.json', 'w').close()\n"
        "torch.save(0, 'tiny.pt')\n"
    )
    before = snapshot(model)

    report = verify_script("train.py")

    assert "ended before" in report.doubts[0]
    assert snapshot(model) == before
    kept = {path.name.partition("-")[0] for path in (tmp_path / "cache").iterdir()}
    assert kept == {"download", "models"}


def test_cuda_code_runs_on_the_cpu_and_the_report_says_so():
    report = verify_script(FOLDER / "cuda_coded.py", steps=2, device="cpu", strict=True)

    assert report.ok, str(report)
    assert any("mapped to the CPU and gloo" in note for note in report.notes)


@slow
def test_a_script_that_spawns_gets_its_own_number_of_ranks_and_one_parent(project):
    report = verify_script(FOLDER / "spawns.py", steps=2, strict=True)

    assert report.ok, str(report)
    assert (report.world_size, report.units) == (3, 3)
    assert not list(project.iterdir())
    with pytest.raises(BadInput, match="-n 3"):
        verify_script(FOLDER / "spawns.py", world_size=2)


@slow
def test_trackers_and_uploads_are_off(tmp_path, monkeypatch):
    (tracker := tmp_path / "site-packages" / "mlflow").mkdir(parents=True)
    (tracker / "__init__.py").write_text("raise SystemExit('the real tracker ran')")
    monkeypatch.syspath_prepend(tracker.parent)
    with socket.create_server(("127.0.0.1", 0)) as hub:
        address = f"http://127.0.0.1:{hub.getsockname()[1]}"
        report = verify_script(FOLDER / "uploads.py", [address], steps=1, timeout=60)

        assert not select.select([hub], [], [], 0)[0]
    assert report.ok, str(report)


@slow
def test_a_module_gets_its_arguments_and_is_gated_by_a_baseline(cli, project):
    (package := project / "training").mkdir()
    shutil.copy(FOLDER / "toy.py", package)
    (project / "psutil.py").write_text("IS_THE_PROJECTS = True")
    (package / "__main__.py").write_text(
        "import sys\n"
        "from psutil import IS_THE_PROJECTS\n"
        "from .toy import Model, fsdp1, fsdp2, start, train\n"
        "start()\n"
        "print('given', sys.argv[1:])\n"
        "train((fsdp1 if '--json' in sys.argv else fsdp2)(Model()))\n"
    )
    run = ("run", "--steps", 2, "--baseline", "plan.json")

    accepted = cli(*run, "--update", "--show-output", "-m", "training", "-n", "5")
    changed = cli(*run, "--json", "report.json", "-m", "training", "--json", "theirs")

    assert accepted.exit_code == 0, accepted.stdout
    assert "given ['-n', '5']" in accepted.stdout
    assert changed.exit_code == 1
    assert "given ['--json', 'theirs']" in changed.stdout
    assert json.loads((project / "report.json").read_text())["checks"]["baseline"] == "fail"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["trian.py"], "did you mean train.py?"),
        (["train.py"], "train.py:2 has a syntax error"),
        (["."], "is a folder"),
        (["-m", "no.such"], "no module no.such"),
        (["--log", ".", FOLDER / "correct.py"], "it is a folder"),
        (["--config", "no.yaml", FOLDER / "correct.py"], "no.yaml"),
    ],
)
def test_bad_input_exits_2(cli, project, arguments, words):
    (project / "train.py").write_text("import torch\nmodel = (\n")
    result = cli("run", *arguments)

    assert result.exit_code == 2
    assert words in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("script", ["deep.py", "train.py"])
@pytest.mark.parametrize("value", ["-" * 100_000 + "1", "1" + "+1" * 100_000], ids=["signs", "sum"])
def test_code_too_deep_for_the_parser_exits_2(cli, project, script, value):
    (project / "deep.py").write_text(f"x = {value}")
    (project / "train.py").write_text("import deep")
    result = cli("run", script)

    assert result.exit_code == 2
    assert "deep.py is nested too deeply" in result.stderr


def test_a_long_sum_that_python_accepts_is_not_refused(project):
    (project / "train.py").write_text("import torch\nx = 1" + "+1" * 1500)
    assert find_script("train.py").imports == {"torch"}
