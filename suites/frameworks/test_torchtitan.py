import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from fixtures.scripts import FOLDER

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("torchtitan"), reason="needs torchtitan"),
]
DEBUG_MODEL = (
    "--module llama3 --config llama3_debugmodel --hf-assets-path model "
    "--dataloader.dataset-path data --training.local-batch-size 1"
)


@pytest.mark.parametrize("fault", [False, True])
def test_the_debug_model(run, data, fault):
    data("text")
    launcher = "--nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint=localhost:0 --role rank"
    run(launcher, "torchtitan.train", f"{DEBUG_MODEL} --training.seq-len 128", fault=fault)


def test_it_is_asked_to_save_and_resumes(run, data):
    data("text")
    flags = f"{DEBUG_MODEL} --training.seq-len 128 --training.steps 600 --checkpoint.enable"
    report = run("--resume --nproc_per_node=2", "torchtitan.train", flags)

    assert report["reached"] == ["saving", "resuming", "end"]
    assert report["checks"]["saved"] == report["checks"]["resume"] == "pass"


MESHES = {
    "TP": (4, "--parallelism.tensor-parallel-degree 2 --training.seq-len 128"),
    # Each rank's half is split again, into blocks of 128 tokens.
    "CP": (2, "--parallelism.context-parallel-degree 2 --training.seq-len 512"),
    "PP": (
        4,
        "--parallelism.pipeline-parallel-degree 2 --training.seq-len 128 "
        "--training.local-batch-size 2 --training.disable-cuda-graphs",
    ),
}


def check(cli, kind, *target):
    ranks, flags = MESHES[kind]
    ours = ["--steps=2", "--timeout=900", "--device=cpu", "--json=report.json", "-n", ranks]
    done = cli("run", *ours, *target, "torchtitan.train", *DEBUG_MODEL.split(), *flags.split())
    report = json.loads(Path("report.json").read_text())
    assert report["parallelism"]["kinds"] == ["FSDP2", kind], done.stdout
    return report, done.stdout


@pytest.mark.parametrize("kind", MESHES)
def test_it_gets_the_true_gradient(cli, data, kind):
    data("text")
    report, output = check(cli, kind, "-m")

    assert (report["verdict"], report["findings"]) == ("pass", []), output
    assert report["checks"]["true-gradient"] == report["checks"]["updates-match"] == "pass", output
    assert "traceback" not in report, output


@pytest.mark.parametrize("kind", MESHES)
def test_a_second_division_by_the_ranks_is_found(cli, data, kind):
    data("text")
    report, output = check(cli, kind, FOLDER / "with_division.py")

    assert [finding["cause"] for finding in report["findings"]] == ["gradient-scale"], output
