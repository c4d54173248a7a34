from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("trl"), reason="needs trl")]
COMMON = "--model_name_or_path model --dataset_name data --per_device_train_batch_size 2"


@pytest.fixture
def launcher():
    config = Path(find_spec("trl").origin).parent / "accelerate_configs" / "fsdp2.yaml"
    return f"--shrink --config_file {config} --num_processes 2"


@pytest.mark.parametrize("fault", [False, True])
def test_sft(run, data, launcher, fault):
    data("text")
    run(launcher, "trl.scripts.sft", f"{COMMON} --gradient_accumulation_steps 2", fault=fault)


def test_sft_with_liger(run, data, launcher):
    data("text")
    plain = run(launcher, "trl.scripts.sft", COMMON)
    fused = run(launcher, "trl.scripts.sft", f"{COMMON} --use_liger_kernel")

    assert "Kernels of liger_kernel ran as plain torch." in fused["notes"]
    assert fused["loss"]["fsdp"] == pytest.approx(plain["loss"]["fsdp"], rel=1e-3)


def test_dpo_with_lora(run, data, launcher):
    data("prompt", "chosen", "rejected")
    run(launcher, "trl.scripts.dpo", f"{COMMON} --use_peft --learning_rate 5e-6")


def test_grpo(run, data, launcher):
    data("prompt")
    Path("rewards.py").write_text(
        "def size(completions, **_):\n    return [float(sum(map(ord, c))) for c in completions]\n"
    )
    generation = "--num_generations 2 --max_completion_length 6 --reward_funcs rewards.size"
    run(launcher, "trl.scripts.grpo", f"{COMMON} {generation}")
