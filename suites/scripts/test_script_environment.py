"""The variables that a script gets from its launcher, and those that it sets itself."""

import shutil

import pytest

from fixtures.scripts import FOLDER
from shardcheck import verify_script

slow = pytest.mark.slow


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Checks a script that begins with the given lines, and then trains."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(FOLDER / "toy.py", tmp_path)

    def run(*lines):
        training = "from toy import Model, fsdp2, start, train", "start()", "train(fsdp2(Model()))"
        (tmp_path / "train.py").write_text("\n".join(["import os", *lines, *training]))
        report = verify_script("train.py", steps=1)
        assert report.ok, str(report)
        return report

    return run


@slow
def test_slurm_is_shown_to_the_script_that_reads_it_and_to_no_library(check, tmp_path, monkeypatch):
    (site := tmp_path / "site-packages").mkdir()
    (site / "library.py").write_text("import os\nIS_ON_SLURM = 'SLURM_NTASKS' in os.environ")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("SLURM_PROCID", "0")  # As in an interactive allocation.
    monkeypatch.setenv("SLURM_NTASKS", "1")

    report = check(
        "import subprocess",
        "assert os.getenv('SLURM_PROCID') == os.environ['LOCAL_RANK']",
        "assert os.environ['SLURM_NTASKS'] == '2'",
        "command = ['scontrol', 'show', 'hostnames', os.environ['SLURM_JOB_NODELIST']]",
        "assert subprocess.check_output(command) == b'localhost\\n'",
        "import library",
        "assert not library.IS_ON_SLURM",
    )

    assert any("Slurm" in note for note in report.notes)


@slow
def test_a_script_that_knows_both_launchers_finds_torchrun_until_it_insists(check):
    check(
        "assert 'SLURM_PROCID' not in os.environ",
        "assert os.environ['SLURM_PROCID'] == os.environ['RANK']",
        "assert 'SLURM_NTASKS' in os.environ",
    )


@slow
def test_a_script_gets_every_variable_that_the_installed_torchrun_sets(check, tmp_path):
    from torch.distributed.run import main

    (tmp_path / "worker.py").write_text("import os; open('names', 'w').write(' '.join(os.environ))")
    main(["--standalone", "--local-addr", "127.0.0.1", "worker.py"])
    names = (tmp_path / "names").read_text().split()
    prefixes = "GROUP_", "LOCAL_", "MASTER_", "RANK", "ROLE_", "TORCHELASTIC_", "WORLD_"
    expected = {name for name in names if name.startswith(prefixes)}
    expected -= {"TORCHELASTIC_SIGNALS_TO_HANDLE"}  # The agent's own, which a worker inherits.

    check(f"assert not (missing := {expected} - set(os.environ)), missing")


def restarts_for(report):
    return [note.split()[3] for note in report.notes if "before its imports" in note]


@slow
def test_a_variable_that_is_set_after_the_import_has_no_effect_and_costs_no_restart(check):
    report = check(
        "os.environ['WANDB_PROJECT'] = 'read by no library on import'",
        "os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'",
        "os.environ['TORCH_HOME'] = 'undone'; del os.environ['TORCH_HOME']",
        "from torch import nn",
        "os.environ['TORCHDYNAMO_VERBOSE'] = '1'",
        "import torch._dynamo",
        "assert not torch._dynamo.config.verbose",
    )

    assert restarts_for(report) == []


@slow
def test_variables_that_are_set_before_the_imports_take_effect(check, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "settings.py").write_text("import os\nos.environ['HF_HUB_OFFLINE'] = '1'")

    report = check(
        "assert 'HF_HOME' not in os.environ or 'own-cache' not in os.environ['HF_HOME']",
        "os.environ['TORCHDYNAMO_VERBOSE'] = '1'",
        "os.environ.update(HF_HOME=os.path.abspath('own-cache'))",
        "import settings",
        "import torch._dynamo, transformers",
        "from huggingface_hub import constants",
        "assert torch._dynamo.config.verbose and constants.HF_HUB_OFFLINE",
        "assert constants.HF_HOME.endswith('own-cache')",
        "os.makedirs(constants.HF_HUB_CACHE + '/download', exist_ok=True)",
    )

    assert sorted(restarts_for(report)) == ["HF_HOME", "HF_HUB_OFFLINE", "TORCHDYNAMO_VERBOSE"]
    assert not (tmp_path / "own-cache").exists()


@slow
def test_what_counts_is_whether_the_reading_library_is_imported_yet(check):
    pytest.importorskip("transformers")

    report = check(
        "import torch",
        "os.environ['DO_NOT_TRACK'] = '1'",  # No integration declares it: its read is observed.
        "from transformers import AutoConfig",
        "os.environ['HF_HUB_ETAG_TIMEOUT'] = '77'",
        "from huggingface_hub import constants",
        "assert constants.HF_HUB_DISABLE_TELEMETRY and constants.HF_HUB_ETAG_TIMEOUT != 77",
    )

    assert restarts_for(report) == ["DO_NOT_TRACK"]
