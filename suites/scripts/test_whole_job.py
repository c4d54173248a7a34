"""A script is wound down to its evaluation, its save and its end, and each of them is checked."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fixtures.configs import CONFIGS
from fixtures.scripts import FOLDER, check, set_ups
from fixtures.scripts.catalogue import JOB_FAULTS
from fixtures.scripts.trees import snapshot
from fixtures.versions import FSDP2_IN_ACCELERATE, needs
from shardcheck import verify_script

FAULTS = set_ups("job_faults.py", {"saves_dtensors_on_one_rank"})
HABITS = set_ups("job_habits.py", {"checkpoints_flat_parameters"})


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_its_twin_passes(fault):
    report = check("job_faults.py", fault)
    twin = check("job_faults.py", fault, "--fixed")

    assert JOB_FAULTS[fault].is_named(report), str(report)
    assert (twin.verdict, twin.findings) == ("pass", ()), str(twin)


@pytest.mark.parametrize("name", HABITS)
def test_a_correct_job_saves_whole_weights_and_ends(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = check("job_habits.py", name)

    assert (report.verdict, report.findings) == ("pass", ()), str(report)
    assert report.checks["saved"] == "pass", str(report)
    assert {"saving", "end"} <= set(report.reached), str(report)
    assert (report.steps, list(tmp_path.iterdir())) == (4, [])


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("raises_at_its_end", "also without FSDP. Rank 0 raised ValueError"),
        pytest.param("hangs_at_its_end", "hangs at", marks=pytest.mark.slow),
        pytest.param("needs_a_gpu_at_its_end", "needs a real GPU", marks=pytest.mark.slow),
        pytest.param("sleeps_at_its_end", "still running at", marks=pytest.mark.slow),
        pytest.param("never_ends", "still running", marks=pytest.mark.slow),
    ],
)
def test_an_end_that_is_not_reached_is_reported_and_fails_nothing(name, note):
    report = check("endings.py", name, strict=True)

    assert (report.verdict, report.steps, report.reached) == ("pass", 4, ()), str(report)
    assert any(note in each.replace("Rank 1", "Rank 0") for each in report.notes), str(report)
    assert "Not checked: evaluation, saving, the script's end" in str(report)


def test_the_end_of_a_script_downloads_and_sends_nothing(monkeypatch):
    methods = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            methods.append(self.command)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"a metric")

        do_GET = do_PATCH = do_POST = do_PUT = answer

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            address = f"http://127.0.0.1:{server.server_port}"
            report = check("endings.py", "publishes_at_its_end", address)
        finally:
            server.shutdown()

    # The PATCH is made in the last compared step.
    assert (report.verdict, set(methods)) == ("pass", {"GET", "PATCH"}), str(report)
    for words in ("a POST request to 127.0.0.1", "a connection to", "`curl`"):
        assert any(words in note for note in report.notes), str(report)


@pytest.mark.slow
def test_a_part_that_a_shortened_epoch_may_have_skipped_is_not_claimed():
    report = check("job_habits.py", "runs_many_epochs")

    assert (report.reached, report.not_checked[0]) == (("saving", "end"), "evaluation"), str(report)


def test_no_finish_ends_at_the_last_compared_step(cli, tmp_path):
    script, file = FOLDER / "job_faults.py", tmp_path / "report.json"
    done = cli("run", "--no-finish", "--steps=2", "--json", file, script, "evaluates_on_one_rank")

    assert done.exit_code == 0, done.stdout
    assert json.loads(file.read_text())["reached"] == []


@pytest.mark.slow
@needs(FSDP2_IN_ACCELERATE)
@pytest.mark.parametrize("config", ["fsdp1.yaml", "fsdp2.yaml"])
@pytest.mark.parametrize("when", ["steps", "epoch"])
def test_trainer_is_asked_to_evaluate_save_and_stop(config, when, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, script = snapshot(tmp_path), FOLDER / "trainer_job.py"
    options = {"config": CONFIGS / config, "steps": 2, "world_size": 2}
    report = verify_script(script, [when], resume=["out/checkpoint-2"], **options)

    assert report.ok, str(report)
    assert report.reached == ("evaluation", "saving", "resuming", "end"), str(report)
    assert report.checks["saved"] == report.checks["resume"] == "pass", str(report)
    assert snapshot(tmp_path) == before
