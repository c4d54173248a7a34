"""`plan` and `memory` on scripts. The model of at_full_size.py has four layers of 1 GiB."""

import json
import shlex

import pytest

from fixtures.configs import CONFIGS
from fixtures.processes import ROOT
from fixtures.scripts import FOLDER
from fixtures.versions import FSDP2_IN_ACCELERATE, needs
from shardcheck import BadInput, make_plan, predict_memory, script_target

SCRIPT, GIB, RANKS = FOLDER / "at_full_size.py", 2**30, 8
QWEN = ROOT / "fixtures" / "forum" / "qwen2.5-7b"
SHARDS = 4 / RANKS
RUNNING = 5.75
"""In GiB: the shards, Adam's moments, two layers' gradients, and FSDP's buffers in backward."""
slow = pytest.mark.slow


def predict(*args, config=None, **options):
    target = script_target(SCRIPT, args, config=config)
    return predict_memory(target, **{"world_size": RANKS} | options)


def peaks(report):
    assert report.ok, report
    return report.memory.loading.total / GIB, report.memory.running.total / GIB


PEAKS = {
    "on_the_host": (SHARDS, RUNNING),
    "moved_by_cuda": (4 + 1 / RANKS, RUNNING),
    "moved_to_a_device": (4 + 1 / RANKS, RUNNING),
    "built_on_the_gpu": (4 + 1 / RANKS, RUNNING),
    "moved_layer_by_layer": (1 + SHARDS, RUNNING),
    "on_meta": (SHARDS, RUNNING),
    "fsdp1": (2 + SHARDS, RUNNING),
    "with_data_on_the_host": (SHARDS, RUNNING),
    "with_workers": (SHARDS, RUNNING),
    "with_a_deleted_encoder": (1, RUNNING),
    "with_an_average": (2 * SHARDS, RUNNING + SHARDS),
    "with_a_teacher": (4 + SHARDS, RUNNING + 4),
    "accumulating": (SHARDS, RUNNING + 2 / RANKS),
    "by_hand": (SHARDS, RUNNING - 2 * SHARDS),
    "in_a_thread": (SHARDS, RUNNING),
    "catching_everything": (SHARDS, RUNNING),
    "with_groups_of_its_own": (SHARDS, RUNNING),
    "from_a_url": (SHARDS, RUNNING),
}


@pytest.mark.parametrize(
    "set_up", [pytest.param(name, marks=() if name == "moved_by_cuda" else slow) for name in PEAKS]
)
def test_only_what_the_script_puts_on_the_gpu_is_counted(set_up):
    assert peaks(predict(set_up)) == pytest.approx(PEAKS[set_up], abs=0.01)


@slow
def test_its_files_stay_as_they_are(tmp_path):
    (tmp_path / "kept.txt").write_text("kept")
    assert peaks(predict("saving_and_loading", tmp_path)) == pytest.approx(
        (SHARDS, RUNNING), abs=0.01
    )
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept.txt": "kept"}


@slow
def test_remedies_are_simulated_on_the_script_itself():
    report = predict("root_only", limit="5GiB")
    simulated = {each.name: each.peak_bytes / GIB for each in report.memory.remedies}
    assert report.causes == ["single-unit", "over-limit"]
    assert simulated["finer-units"] == pytest.approx(RUNNING, abs=0.01)
    assert any(each.fits for each in report.memory.remedies)


@slow
def test_the_flags_try_another_set_up_on_the_script():
    report = predict("moved_by_cuda", load="meta", checkpointing=True)
    assert peaks(report)[0] == pytest.approx(SHARDS, abs=0.01)
    assert report.plan.checkpointed == ("layers.*",)


@slow
@needs(FSDP2_IN_ACCELERATE)
@pytest.mark.parametrize("device_map", [(), ("cuda",)], ids=["host", "gpu"])
def test_a_trainer_script_has_its_own_dtype_adapters_and_batch(device_map):
    report = predict("pretrained", QWEN, *device_map, config=CONFIGS / "fsdp2.yaml")
    adapters = 28 * 16 * (2 * 3584 + 3584 + 512)
    weights = 2 * (report.plan.parameters - adapters) + 4 * adapters
    parts = report.memory.running.parts

    assert report.plan.parameters == 7_615_616_512 + adapters
    assert parts["parameters"] == pytest.approx(weights / RANKS, rel=0.001)
    assert parts["optimizer"] == pytest.approx(8 * adapters / RANKS, rel=0.001)
    assert report.plan.checkpointed == ("base_model.model.model.layers.*",)
    assert (report.memory.loading.total > weights - 4 * adapters) == bool(device_map)
    assert "2 x 1,024" in str(report)


@slow
@pytest.mark.parametrize(
    ("set_up", "said"),
    [
        ("one_step", "ended after one step"),
        ("no_model", "ended before it called a model"),
        ("crashing", "at_full_size.py:26: RuntimeError"),
    ],
)
def test_a_script_that_takes_no_two_steps_does_not_pass(set_up, said):
    report = predict(set_up, limit="80GiB")
    assert (report.verdict, report.findings) == ("inconclusive", ())
    assert said in report.doubts[0]


@slow
def test_a_script_that_only_infers_is_followed_to_its_end():
    report = predict("inference")
    assert (report.ok, report.memory.running.parts["optimizer"]) == (True, 0)
    assert "ended without a training step" in str(report)


@slow
@pytest.mark.parametrize(
    ("set_up", "said"),
    [("selecting_by_value", "depends on its data"), ("from_the_hub", "fetches no weights")],
)
def test_what_a_dry_run_cannot_do_is_refused(set_up, said, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(BadInput, match=said):
        predict(set_up)


@slow
def test_a_script_that_spawns_chooses_its_ranks():
    report = make_plan(script_target(ROOT / "examples" / "spawn_fsdp1.py"))
    assert (report.ok, report.fsdp_version) == (True, 1), report


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ("-n4 SCRIPT on_the_host", 4),
        pytest.param("--nnodes 4 --nproc-per-node 8 SCRIPT on_the_host", 32, marks=slow),
        pytest.param("torchrun --nproc_per_node=4 SCRIPT on_the_host", 4, marks=slow),
        pytest.param("-n 16 -m fixtures.scripts.at_full_size on_the_host", 16, marks=slow),
    ],
)
def test_our_flags_and_the_launchers_come_before_the_script(
    cli, tmp_path, monkeypatch, line, ranks
):
    monkeypatch.chdir(ROOT)
    words = shlex.split(line.replace("SCRIPT", str(SCRIPT)))
    done = cli("plan", "--json", tmp_path / "plan.json", *words)
    assert done.exit_code == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "plan.json").read_text())["plan"]["world_size"] == ranks


@slow
def test_a_baseline_of_a_script_is_accepted_by_the_command_that_is_printed(cli, tmp_path):
    line = ["memory", "--baseline", tmp_path / "plan.json", SCRIPT]
    missing = cli(*line, "on_the_host")
    accept = shlex.split(missing.stdout.partition("commit it: shardcheck ")[2].splitlines()[0])

    assert (missing.exit_code, cli(*accept).exit_code) == (1, 0)
    assert cli(*line, "on_meta").exit_code == 0
    assert "4 units became part of the root" in cli(*line, "root_only").stdout


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("absent.py", "There is no script absent.py"),
        ("--model llama SCRIPT", "Both"),
        ("--lora SCRIPT", "a script has its own set-up"),
        ("--seq-len 8 SCRIPT", "--seq-len does not apply to a script"),
        ("-m", "nothing to check"),
        (f"{ROOT}/fixtures/plans.py", "plans.py:NAME"),
    ],
)
def test_bad_input(cli, line, said):
    done = cli("memory", *shlex.split(line.replace("SCRIPT", str(SCRIPT))))
    assert (done.exit_code, said in done.stderr) == (2, True), done.stderr
