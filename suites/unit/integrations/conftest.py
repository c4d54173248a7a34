import shutil
import textwrap

import pytest

from fixtures.scripts import FOLDER
from fixtures.scripts.trees import snapshot
from shardcheck import verify_script


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with `toy.py` in it. The Hugging Face libraries are kept offline."""
    folder = tmp_path / "project"
    folder.mkdir()
    shutil.copy(FOLDER / "toy.py", folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    return folder


@pytest.fixture
def passing_script(project):
    """Checks a script, which must pass and leave the project's files as they were."""

    def check(source, **options):
        (project / "train.py").write_text(textwrap.dedent(source))
        before = snapshot(project)
        report = verify_script("train.py", steps=2, device="cpu", **options)
        assert report.ok, f"{report}\n{report.output}"
        assert snapshot(project) == before
        return report

    return check
