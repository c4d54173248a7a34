import pytest

pytestmark = pytest.mark.slow


def test_a_file_that_is_loaded_onto_a_gpu_arrives_on_the_cpu(passing_script):
    pytest.importorskip("safetensors")

    passing_script("""
        import os
        import torch
        from safetensors import safe_open
        from safetensors.torch import load_file, save_file
        from toy import Model, fsdp2, start, train

        start()
        rank = int(os.environ["LOCAL_RANK"])
        file = f"{rank}.safetensors"
        save_file({"ones": torch.ones(3)}, file)
        assert load_file(file, device=rank)["ones"].sum() == 3
        with safe_open(file, "pt", f"cuda:{rank}") as opened:
            assert opened.get_tensor("ones").sum() == 3
        train(fsdp2(Model()))
    """)
