import json
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("llamafactory"), reason="needs llamafactory"),
]


@pytest.mark.parametrize("fault", [False, True])
def test_sft_with_lora(run, data, fault):
    data("instruction", "output", input="")
    Path("data/dataset_info.json").write_text(json.dumps({"own": {"file_name": "train.jsonl"}}))
    launcher = (
        "--shrink --num_processes 2 --use_fsdp --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP "
        "--mixed_precision bf16"
    )
    arguments = (
        "--stage sft --do_train --finetuning_type lora --model_name_or_path model --dataset own "
        "--template default --output_dir out --per_device_train_batch_size 2 --bf16"
    )
    run(launcher, "llamafactory.launcher", arguments, fault=fault)
