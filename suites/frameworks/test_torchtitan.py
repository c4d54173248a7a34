from importlib.util import find_spec

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("torchtitan"), reason="needs torchtitan"),
]


@pytest.mark.parametrize("fault", [False, True])
def test_the_debug_model(run, data, fault):
    data("text")
    launcher = "--nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint=localhost:0 --role rank"
    arguments = (
        "--module llama3 --config llama3_debugmodel --hf-assets-path model "
        "--dataloader.dataset-path data --training.seq-len 128 --training.local-batch-size 1"
    )
    run(launcher, "torchtitan.train", arguments, fault=fault)
