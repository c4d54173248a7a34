"""`--model` and `--config`, as a user types them."""

import json
import subprocess
import sys

import pytest

from fixtures.configs import CONFIGS
from fixtures.forum.static_codegen import PASTED
from fixtures.versions import needs


def test_flags_override_the_config_and_the_report_says_so(cli, tmp_path):
    flags = ["--fsdp", 2, "--precision", "fp16", "--steps", 2, "--json", tmp_path / "report.json"]
    result = cli("verify", "--model", "llama", "--config", CONFIGS / "fsdp1.yaml", *flags)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (result.exit_code, report["fsdp"]["version"]) == (0, 2)
    assert "overridden by --fsdp 2 --precision fp16" in result.stdout
    assert "the fp16 loss scaler" in result.stdout
    assert "Wrapped" not in result.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model", "codegen", "--config", PASTED], "curly quotes"),
        (["--model", "llama", "--config", "missing.yaml"], "does not exist"),
        pytest.param(
            ["--model", "voxtral_realtime"], "cannot be shrunk", marks=needs("transformers>=5.17")
        ),
    ],
)
def test_what_cannot_be_checked_exits_2(cli, arguments, words):
    result = cli("verify", *arguments)
    assert result.exit_code == 2
    assert words in " ".join(result.stderr.split())
    assert "Traceback" not in result.stderr


def test_importing_the_package_leaves_torch_alone():
    code = "import sys, shardcheck.hf; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
