"""What a script on the CPU cannot show: other versions of the libraries, and shared GPUs."""

import sys
from types import SimpleNamespace

import pytest

from fixtures.jobs import call_in_job
from shardcheck import BadInput
from shardcheck.integrations import hooks


@pytest.mark.parametrize(
    ("hook", "name", "members"),
    [
        (hooks.in_script, "transformers.utils.hub", {"PushToHubMixin": type("Mixin", (), {})}),
        (hooks.in_script, "wandb", {"init": print}),
        (hooks.on_fake_cuda, "transformers.training_args", {}),
        (
            hooks.on_fake_cuda,
            "lightning.fabric.accelerators.cuda",
            {"CUDAAccelerator": type("Accelerator", (), {})},
        ),
    ],
)
def test_a_version_that_has_renamed_a_patched_name_is_noticed(hook, name, members):
    with pytest.raises(BadInput, match="is gone"):
        dict(hook._patchers)[name](SimpleNamespace(**members), None)


def devices_that_loaders_get_on_two_shared_gpus():
    from shardcheck.launch.placement import Placement
    from shardcheck.programs.program import adapt_fsdp_to

    class Model:
        @classmethod
        def from_pretrained(cls, device_map):
            return device_map

    safetensors = SimpleNamespace(safe_open=lambda file, framework, device: device)
    sys.modules["safetensors"] = safetensors
    sys.modules["transformers.modeling_utils"] = SimpleNamespace(PreTrainedModel=Model)
    adapt_fsdp_to(Placement("nccl", world_size=4, gpus=("0", "1")))
    return safetensors.safe_open("file", "pt", "cuda:3"), Model.from_pretrained(device_map={"": 2})


@pytest.mark.slow
def test_loaders_wrap_the_index_of_a_shared_gpu_around():
    assert call_in_job(devices_that_loaders_get_on_two_shared_gpus) == ("cuda:1", {"": 0})
