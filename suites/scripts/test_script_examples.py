"""The scripts in examples/, and `--shrink` and `--config`, which several of them use."""

import json
from pathlib import Path

import pytest

from fixtures.scripts import FOLDER
from fixtures.versions import FSDP2_IN_ACCELERATE, TRAINER_READS_THE_WHOLE_FILE, needs
from shardcheck import BadInput, verify_script

EXAMPLES = Path(__file__).parents[2] / "examples"
CONFIG = EXAMPLES / "accelerate_fsdp2.yaml"
slow = pytest.mark.slow


@pytest.fixture
def huge_model(tmp_path, monkeypatch):
    """A config of about 80B parameters, with no weights."""
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 8192, "intermediate_size": 32768, "num_hidden_layers": 80}
    config = {"model_type": "llama", "vocab_size": 1000, "num_attention_heads": 64, **sizes}
    (tmp_path / "huge").mkdir()
    (tmp_path / "huge" / "config.json").write_text(json.dumps(config))
    return "huge"


def test_the_readmes_script_is_caught_at_its_lines_and_passes_once_fixed(cli, tmp_path):
    lines = (EXAMPLES / "finetune.py").read_text().splitlines()
    built = next(index for index, line in enumerate(lines) if line.startswith("optimizer ="))
    caught = cli("run", "--steps", 2, EXAMPLES / "finetune.py")

    lines.insert(lines.index("fully_shard(model)"), lines.pop(built))
    (tmp_path / "fixed.py").write_text("\n".join(lines))
    fixed = cli("run", "--steps", 2, "--strict", "--no-finish", tmp_path / "fixed.py")

    assert caught.exit_code == 1
    assert "stale-optimizer" in caught.stdout
    assert f"finetune.py:{built + 1}" in caught.stdout
    assert f"finetune.py:{built + 3}" in caught.stdout
    assert fixed.exit_code == 0, fixed.stdout


@pytest.mark.parametrize("script", ["spawn_fsdp1.py", pytest.param("distil.py", marks=slow)])
def test_a_plain_example_passes(script):
    report = verify_script(EXAMPLES / script, steps=2, strict=True)

    assert report.ok, str(report)


@slow
@needs(FSDP2_IN_ACCELERATE)
def test_the_accelerate_example_passes_with_its_config(huge_model):
    script, args = EXAMPLES / "accelerate_loop.py", ["--model", huge_model]
    report = verify_script(script, args, config=CONFIG, shrink=True, steps=2, strict=True)

    assert report.ok, str(report)
    assert (report.fsdp_version, report.checks["config"]) == (2, "pass")


@slow
def test_without_its_config_it_is_not_sharded(huge_model):
    script, args = EXAMPLES / "accelerate_loop.py", ["--model", huge_model]
    report = verify_script(script, args, shrink=True, steps=1)

    assert (report.verdict, report.causes) == ("fail", ["not-sharded"])
    assert "--config" in report.notes[-1]


@slow
def test_a_class_that_the_model_lacks_is_refused_with_the_right_one(huge_model, tmp_path):
    config = tmp_path / "wrong.yaml"
    config.write_text(f"{CONFIG.read_text()}  fsdp_transformer_layer_cls_to_wrap: LlamaLayer\n")
    script, args = EXAMPLES / "accelerate_loop.py", ["--model", huge_model]

    with pytest.raises(BadInput, match="did you mean LlamaDecoderLayer"):
        verify_script(script, args, config=config, shrink=True)


@slow
@pytest.mark.parametrize("version", [None, 1])
def test_the_trainer_example_passes_as_it_is_and_with_a_trainer_config(huge_model, version):
    pytest.importorskip("peft")
    config = version and Path("fsdp.json")
    if config:
        config.write_text(json.dumps({"version": version}))
    script, args = EXAMPLES / "trainer_lora.py", ["--model", huge_model]
    report = verify_script(script, args, config=config, shrink=True, steps=5, strict=True)

    assert report.ok, str(report)
    assert report.fsdp_version == (version or 2)
    assert not Path("trainer-output").exists()


@slow
def test_a_tiny_model_keeps_its_class_vocabulary_and_mode_and_its_units(huge_model):
    report = verify_script(
        FOLDER / "pretrained.py", [huge_model], shrink=True, steps=2, strict=True
    )

    assert report.ok, str(report)
    assert "LlamaForCausalLM 1000 False sdpa" in report.output
    assert report.units > 2


def test_a_model_that_is_too_large_is_refused_before_it_loads(cli, huge_model):
    result = cli("run", FOLDER / "pretrained.py", huge_model)

    assert result.exit_code == 2
    assert "huge is too large" in result.stderr
    assert "add --shrink" in result.stderr


@slow
def test_so_is_one_that_the_script_builds_itself():
    with pytest.raises(BadInput, match="too large"):
        verify_script(FOLDER / "doubtful.py", ["too_large"])


def check_trainer(model, fsdp_config, arguments):
    """Checks a Trainer script that builds its `TrainingArguments` with the code `arguments`."""
    Path("fsdp.json").write_text(json.dumps(fsdp_config))
    Path("train.py").write_text(
        "import torch\n"
        "from dataclasses import replace\n"
        "from transformers import AutoModelForCausalLM, Trainer, TrainingArguments\n"
        f"arguments = {arguments}\n"
        f"model = AutoModelForCausalLM.from_pretrained({model!r}, dtype=torch.float32)\n"
        "data = [{'input_ids': row, 'labels': row} for row in torch.arange(512).view(64, 8)]\n"
        "trainer = Trainer(model, arguments, train_dataset=data)\n"
        "print('reshards:', bool(trainer.accelerator.state.fsdp_plugin.reshard_after_forward))\n"
        "trainer.train()\n"
    )
    return verify_script("train.py", config="fsdp.json", shrink=True, steps=1, device="cpu")


@needs(TRAINER_READS_THE_WHOLE_FILE)
def test_an_fsdp_argument_that_trainer_rejects_with_the_file_is_refused(huge_model):
    arguments = "TrainingArguments(fsdp='hybrid_shard auto_wrap offload')"
    with pytest.raises(BadInput, match=r"fsdp='hybrid_shard.*fsdp\.json.*only .* FSDP1"):
        check_trainer(huge_model, {"version": 2}, arguments)


@pytest.mark.parametrize(
    ("fsdp_config", "arguments", "reshards", "said"),
    [
        ({}, "replace(TrainingArguments(fsdp='shard_grad_op offload'))", False, "offload=true"),
        pytest.param(
            {}, "TrainingArguments(fsdp=['shard_grad_op'], bf16=True)", False, "bf16", marks=slow
        ),
        pytest.param(
            {"reshard_after_forward": True},
            "TrainingArguments(fsdp='shard_grad_op', fsdp_config={'cpu_offload': True})",
            True,
            "replaced the script's own fsdp_config",
            marks=slow,
        ),
        pytest.param({}, "TrainingArguments()", True, "A real run needs fsdp=True", marks=slow),
    ],
    ids=["copied string", "list", "the file wins", "absent"],
)
@needs(TRAINER_READS_THE_WHOLE_FILE)
def test_the_scripts_fsdp_argument_counts_and_the_notes_say_what_ran(
    huge_model, fsdp_config, arguments, reshards, said
):
    report = check_trainer(huge_model, {"version": 2, **fsdp_config}, arguments)

    assert report.ok, str(report)
    assert f"reshards: {reshards}" in report.output
    [reading] = [note for note in report.notes if note.startswith("Trainer reads")]
    assert f"reshard_after_forward={str(reshards).lower()}" in reading
    assert any(said in note for note in report.notes)


@slow
def test_trainers_settings_are_said_to_override_an_accelerate_config(huge_model):
    pytest.importorskip("peft")
    script, args = EXAMPLES / "trainer_lora.py", ["--model", huge_model]
    report = verify_script(script, args, config=CONFIG, shrink=True, steps=3)

    assert report.ok, str(report)
    assert any("override those that accelerate reads" in note for note in report.notes)
