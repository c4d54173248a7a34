"""`fit`, and what `memory` and `verify` say of the set-up that it chose."""

import json

import pytest

from fixtures.versions import needs
from shardcheck import BadInput, find_fit, predict_memory, script_target, verify
from shardcheck.hf import configured_scenario

pytestmark = needs("accelerate>=1.10")
slow = pytest.mark.slow

CONFIG = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 6,
    "vocab_size": 4000,
}
JOB = {"seq_len": 2048, "unpadded": True}
SCRIPT = """\
import torch.distributed
from transformers import AutoModelForCausalLM

torch.distributed.init_process_group("nccl")
model = AutoModelForCausalLM.from_pretrained({model!r}, use_cache=False).train()
{code}
optimizer = torch.optim.AdamW(model.parameters())
while True:
    tokens = torch.randint(100, (1, 2048)).cuda()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return str(tmp_path)


@pytest.mark.parametrize(
    ("ranks", "limit", "precision", "expected"),
    [
        (8, "80GiB", None, "no reshard"),
        pytest.param(8, "2.35GiB", None, "reshard, checkpoint", marks=slow),
        pytest.param(8, "1.7GiB", None, "reshard, checkpoint, offload", marks=slow),
        pytest.param(32, "80GiB", "bf16", "4 x 8 shards, no reshard", marks=slow),
    ],
)
def test_the_file_and_the_code_are_what_was_chosen(
    model, tmp_path, ranks, limit, precision, expected
):
    out = tmp_path / "fit.yaml"
    report = find_fit(model, world_size=ranks, limit=limit, precision=precision, out=out, **JOB)
    assert report.ok, report
    chosen, options = report.fit.chosen, report.fit.options
    assert str(chosen.choice) == expected
    assert {each.outcome for each in options[: options.index(chosen)]} <= {"over"}

    scenario = configured_scenario(model, out)
    confirmed = predict_memory(scenario, limit=limit, **JOB)
    assert (confirmed.ok, confirmed.findings) == (True, ())
    assert (confirmed.memory.peak_bytes, confirmed.plan) == (chosen.peak_bytes, report.plan)
    assert verify(scenario, steps=2, device="cpu").ok

    (tmp_path / "train.py").write_text(SCRIPT.format(model=model, code=report.fit.code))
    by_hand = predict_memory(script_target(tmp_path / "train.py"), world_size=ranks)
    assert by_hand.plan == report.plan
    assert by_hand.memory.peak_bytes == pytest.approx(chosen.peak_bytes, rel=0.05)


@slow
def test_an_estimated_peak_is_near_the_simulated_one(model):
    options = find_fit(model, world_size=16, limit="80GiB", **JOB).fit.options
    estimated = [each for each in options if not each.is_simulated]
    assert estimated
    for option in estimated:
        limit = round(option.peak_bytes * 1.05)
        chosen = find_fit(model, world_size=16, limit=limit, **JOB).fit.chosen
        assert chosen.cost.seconds <= option.cost.seconds


@slow
def test_a_set_up_that_trains_wrongly_is_passed_over():
    """accelerate's checkpointing under FSDP2 draws new dropout masks."""
    report = find_fit("gpt2", world_size=4, seq_len=1024, batch_size=8, limit="8GiB")
    failed = [each for each in report.fit.options if each.outcome == "fails"]

    assert report.ok, report
    assert (report.fit.chosen.choice.version, report.fit.chosen.choice.checkpointing) == (1, True)
    assert "checkpoint-rng" in failed[0].failure


@slow
def test_if_nothing_fits_it_says_what_would_and_writes_nothing(cli, model, tmp_path):
    out, file = tmp_path / "fit.yaml", tmp_path / "fit.json"
    question = ["fit", "--model", model, "--seq-len", 2048, "--limit", "2.5GiB", "--no-offload"]
    done = cli(*question, "-n", 2, "--out", out, "--json", file)
    report = json.loads(file.read_text())
    [remedy] = [each for each in report["memory"]["remedies"] if each["name"] == "more-ranks"]

    assert (done.exit_code, report["fit"]["chosen"], out.exists()) == (1, None, False)
    assert remedy["fits"]
    assert remedy["change"] in report["findings"][0]["fix"]
    assert cli(*question, "-n", remedy["change"].split()[1]).exit_code == 0


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-n 8 --limit 80GiB", "no model"),
        ("--model llama --limit 80GiB", "-n 8"),
        ("--model llama -n 8", "--limit"),
        ("--model llama -n 8 --limit 80", "not a size"),
        ("--model llama -n 12 --limit 80GiB --gpus-per-node 8", "do not fill nodes"),
        ("--model llama -n 8 --limit 80GiB --out same --json same", "two files"),
        ("--model llama -n 8 --limit 80GiB --out .", "it is a folder"),
        pytest.param("--model llama -n 8 --limit 9GiB --wrap Llama", "no module", marks=slow),
        pytest.param("--model llama -n 8 --limit 9GiB --cp 3", "a multiple of 3", marks=slow),
    ],
)
def test_bad_input(cli, line, said):
    done = cli("fit", *line.split())
    assert (done.exit_code, said in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("option", "said"), [("dtype", "no option 'dtype'"), ("precision", "not a precision")]
)
def test_a_bad_option_is_refused(option, said):
    with pytest.raises(BadInput, match=said):
        find_fit("llama", world_size=8, limit="80GiB", **{option: "int8"})
