from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("litgpt"), reason="needs litgpt")]

CHECKPOINT = """\
name: tiny
block_size: 256
padded_vocab_size: 320
n_layer: 2
n_head: 4
n_embd: 32
"""


@pytest.mark.parametrize("fault", [False, True])
def test_finetuning(run, data, fault):
    import litgpt

    data("instruction", "output")
    Path("model/model_config.yaml").write_text(CHECKPOINT)
    model = litgpt.GPT(litgpt.Config.from_file("model/model_config.yaml"))
    torch.save(model.state_dict(), "model/lit_model.pth")
    arguments = (
        "finetune_full model --devices 2 --precision bf16-mixed --data JSON "
        "--data.json_path data/train.jsonl --data.val_split_fraction 0.1 --data.num_workers 0 "
        "--train.global_batch_size 4 --eval.max_iters 1"
    )
    run("", "litgpt", arguments, fault=fault)
