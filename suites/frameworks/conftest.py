"""Real frameworks from their own launch lines. `ci/job frameworks NAME` installs each."""

import json
import random
import shlex
from pathlib import Path

import pytest

from fixtures.scripts import FOLDER

WORDS = ("a", "cat", "dog", "ran", "sat", "on", "under", "the", "red", "mat", "hill", "slowly")
SPECIAL = ["<s>", "</s>", "<pad>"]
CHAT = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working folder, with no network, that holds a tokenizer and a Llama-3-8B's config."""
    tokenizers = pytest.importorskip("tokenizers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    Path("model").mkdir()
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(WORDS, min_frequency=1, special_tokens=SPECIAL)
    tokenizer.save("model/tokenizer.json")
    tokenizer.save_model("model")
    special = dict(zip(("bos_token", "eos_token", "pad_token"), SPECIAL, strict=True))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT, **special}
    Path("model/tokenizer_config.json").write_text(json.dumps(settings))
    sizes = {"hidden_size": 4096, "num_hidden_layers": 32, "num_key_value_heads": 8}
    tokens = {"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 1}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **sizes, **tokens}
    Path("model/config.json").write_text(json.dumps(config))


@pytest.fixture
def data():
    """Writes data/train.jsonl, with a random sentence in each of the named columns."""

    def write(*columns, **constants):
        words = random.Random(0)
        rows = []
        for _ in range(64):
            rows.append({name: " " + " ".join(words.choices(WORDS, k=8)) for name in columns})
        Path("data").mkdir()
        Path("data/train.jsonl").write_text("\n".join(json.dumps(row | constants) for row in rows))

    return write


@pytest.fixture
def run(cli):
    """Checks `LAUNCHER -m MODULE ARGUMENTS`. It must pass, or with `fault` be caught."""

    def check(launcher, module, arguments="", *, fault=False):
        target = [FOLDER / "with_fault.py", module] if fault else ["-m", module]
        ours = ["--steps=3", "--timeout=900", "--device=cpu", "--json=report.json"]
        done = cli("run", *ours, *shlex.split(launcher), *target, *shlex.split(arguments))
        assert done.exit_code == (1 if fault else 0), done.stdout + done.stderr
        report = json.loads(Path("report.json").read_text())
        assert report["steps"] == 3, done.stdout
        assert report["checks"]["gradients-match"] == ("fail" if fault else "pass"), done.stdout
        if not fault:
            warned = [each for each in report["findings"] if each["check"] == "true-gradient"]
            assert (report["checks"]["true-gradient"], warned) == ("pass", []), done.stdout
        return report

    return check
