import json
import os
import pty
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from fixtures.processes import SHARDCHECK
from fixtures.reports import FAILING
from fixtures.versions import needs
from shardcheck.cli.main import execute

CHECKS = {
    "schedule",
    *("loss-curve", "gradients-arrive", "weights-change", "gradients-match"),
    *("true-gradient", "updates-match"),
    *("ranks-agree", "sharded", "finite", "completes"),
}
SCENARIOS = """
from fixtures.faults.wrapping import head_outside_every_unit
from fixtures.sharding import Kit

kit = Kit(version=1)
correct = kit.scenario(steps=1)
idle = kit.scenario(step=lambda loop: None)
no_scalar = kit.scenario(loss=lambda model, batch: model(batch["tokens"]))
number = 3

def faulty():
    return head_outside_every_unit(kit, fixed=False)
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "mis ensayos" / "prüfung.py"
    path.parent.mkdir()
    path.write_text(SCENARIOS)
    return path


@needs("transformers>=4.57")
def test_the_main_job(cli, tmp_path):
    result = cli("verify", "--model", "llama", "--json", tmp_path / "new" / "report.json")
    report = json.loads((tmp_path / "new" / "report.json").read_text())
    assert (result.exit_code, result.stderr) == (0, "")
    assert (report["schema"], report["verdict"], report["findings"]) == (1, "pass", [])
    assert (report["world_size"], report["steps"], report["fsdp"]) == (
        2,
        8,
        {"version": 2, "units": 3},
    )
    assert report["checks"] == dict.fromkeys(CHECKS, "pass")
    assert report["loss"]["fsdp"] == pytest.approx(report["loss"]["reference"])
    assert report["loss"]["fsdp"][-1] < report["loss"]["fsdp"][0]
    assert all(word in result.stdout for word in (*CHECKS, "FSDP loss", "reference", "PASS"))
    assert "\x1b" not in result.stdout


def test_a_failure_exits_1_with_its_cause_and_fix(cli, file):
    result = cli("verify", f"{file}:faulty", "--steps", 1, "--json", file.with_suffix(".json"))
    (finding,) = json.loads(file.with_suffix(".json").read_text())["findings"]
    assert result.exit_code == 1
    assert (finding["cause"], finding["parameters"]) == ("unsynced-parameter", ["head.weight"])
    assert "FAIL  head.weight is not synchronised between ranks" in result.stdout
    assert f"Fix: {finding['fix']}" in result.stdout


def test_a_run_that_proves_nothing_exits_3(cli, file):
    result = cli("verify", f"{file}:idle")
    assert result.exit_code == 3
    assert "INCONCLUSIVE" in result.stdout


def test_a_bug_of_ours_exits_4(cli, file, monkeypatch):
    monkeypatch.setattr("shardcheck.api.run_job", lambda *_, **__: 1 / 0)
    result = cli("verify", f"{file}:correct")
    assert result.exit_code == 4
    assert "bug in shardcheck" in result.stderr


no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "nothing to check"),
        ("--model lama", "llama"),
        ("--model llama --task chat", "causal-lm"),
        ("--model llama --wrap LlamaLayer", "LlamaDecoderLayer"),
        ("--model llama --steps 0", "at least 1"),
        ("--model llama -n 0", "at least 1"),
        ("--model llama --steps 1000000", "at most 10,000"),
        ("--model llama --timeout -1", "above 0"),
        ("--model llama --update", "--baseline"),
        ("--model llama --json FILE/report.json", "cannot be written"),
        ("--model llama --json same --html same", "two files"),
        ("missing.py:scenario", "no file missing.py"),
        ("FILE", "prüfung.py:NAME"),
        ("FILE:corect", "did you mean correct?"),
        ("FILE:number", "not a Scenario"),
        ("FILE:correct --fsdp 1", "applies to --model"),
        ("FILE:correct -n 999", "at most 16"),
        ("FILE:no_scalar", "not a scalar"),
        pytest.param("FILE:correct --backend nccl", "needs a GPU", marks=no_gpu),
        pytest.param("FILE:correct --device cuda", "needs a GPU", marks=no_gpu),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_the_fix(cli, file, arguments, words):
    result = cli("verify", *(part.replace("FILE", str(file)) for part in arguments.split()))
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr
    assert "Fix: " in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def broken(:", "SyntaxError"),
        ("\nimport no_such_module", "prüfung.py:2: ModuleNotFoundError"),
        (
            "import torch\nfrom fixtures.sharding import Kit\n"
            "correct = Kit().scenario(model=lambda: torch.nn.Linear(1 << 20, 1 << 20))",
            "too large",
        ),
    ],
    ids=["syntax", "import", "size"],
)
def test_a_file_that_cannot_be_checked_exits_2(cli, file, source, words):
    file.write_text(source)
    result = cli("verify", f"{file}:correct")
    assert result.exit_code == 2
    assert words in result.stderr


@pytest.mark.parametrize("arguments", ["--help", "verify --help", "verify --fsdp 3", "explain"])
def test_help_and_usage_errors_start_no_torch(arguments):
    probe = (
        "import sys, psutil; from shardcheck.cli.main import execute; execute(sys.argv[1:]);"
        "sys.exit('torch' in sys.modules or bool(psutil.Process().children()))"
    )
    command = [sys.executable, "-c", probe, *arguments.split()]
    assert subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.parametrize(("variables", "is_coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_colour_unless_it_declines(variables, is_coloured):
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "PYTHONPATH": os.environ.get("PYTHONPATH", ""), **variables}
    subprocess.run([*SHARDCHECK, "verify"], stderr=theirs, env=environment)
    assert (b"31m" in os.read(ours, 4096)) == is_coloured
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    "api",
    [
        "torch.distributed.fsdp._init_utils._init_param_handle_from_params",
        "torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup.wait_for_unshard",
    ],
)
def test_a_private_api_that_has_moved_names_the_supported_versions(cli, file, api):
    file.write_text(f"{SCENARIOS}\nimport torch\ndel {api}")
    result = cli("verify", f"{file}:correct")
    assert (result.exit_code, result.stdout) == (2, "")
    assert api.rpartition(".")[2] in result.stderr
    assert "torch 2.8 to 2.14" in result.stderr


HOSTILE = "x\n::error::a\n\x1b[31m:\x1b[0m:add-mask::b ##[group]c\x1b]0;title\x07\x9b2J\x0e"


def assert_only_text(printed):
    assert "error::a" in printed
    assert not re.search(r"^\s*::|##\[|[\x00-\x08\x0b-\x1f\x7f-\x9f]", printed, re.MULTILINE)


@pytest.fixture(params=["true", ""], ids=["workflow", "elsewhere"])
def anywhere(request, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", request.param)


@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["run", HOSTILE], 2), (["explain", "a", HOSTILE], 2), (["memory", "--model", "llama"], 4)],
    ids=["bad input", "usage", "progress and bug"],
)
def test_a_users_text_stays_text_in_every_message(cli, monkeypatch, arguments, code):
    def crash(job, on_progress):
        on_progress(HOSTILE)
        raise RuntimeError(HOSTILE)

    monkeypatch.setattr("shardcheck.api.run_job", crash)
    result = cli(*arguments)
    assert result.exit_code == code
    assert_only_text(result.stderr)


@pytest.fixture
def script_prints(monkeypatch):
    def set_output(output):
        report = replace(FAILING, output=output)
        monkeypatch.setattr("shardcheck.api.run_job", lambda *_: report)

    return set_output


@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("flags", [["--show-output"], ["--log", "/dev/stdout"]], ids=" ".join)
def test_a_scripts_output_stays_text_beside_our_annotations(capfd, file, script_prints, flags):
    script_prints(HOSTILE + "\n")
    assert execute(["run", *flags, str(file)]) == 1
    printed, ours = re.subn("(?m)^::.*title=shardcheck.*", "", capfd.readouterr().out)
    assert ours == (len(FAILING.findings) if os.environ["GITHUB_ACTIONS"] else 0)
    assert_only_text(printed)


def test_on_a_terminal_a_script_keeps_only_its_colours(cli, file, script_prints, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    script_prints("\x1b[35mpink\x1b[0m\r\n\x1b]8;;file:///a\x1b\\link\x1b]8;;\x1b\\ \x1b[8mhid\n")
    lines = cli("run", "--show-output", file).stdout.splitlines()
    assert lines[:2] == ["\x1b[35mpink\x1b[0m", "link hid"]
