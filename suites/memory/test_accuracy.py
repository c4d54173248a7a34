"""The prediction against what real ranks allocate."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from fixtures.memory_setups import (
    MODEL_FLAGS,
    OFFLOADED,
    SCRIPTS,
    SETUPS,
    compare,
    compare_model,
    compare_script,
)
from fixtures.versions import has

QUICK = ("FSDP2, checkpointing", "FSDP1 per layer")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in SETUPS]
)
def test_the_peak_is_within_5_percent_of_the_profilers(name):
    predicted, measured = compare(SETUPS[name], on="cpu")
    assert predicted == pytest.approx(measured, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_FLAGS)
def test_so_is_that_of_a_model_with_flags(name, tmp_path):
    flags = MODEL_FLAGS[name]
    if flags.get("weights") == "4bit" and not find_spec("bitsandbytes"):
        pytest.skip("needs bitsandbytes")
    if flags.keys() & {"tp", "cp"} and not has("accelerate>=1.10"):
        pytest.skip("needs accelerate>=1.10")
    predicted, measured = compare_model(flags, tmp_path)
    assert predicted == pytest.approx(measured, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("set_up", SCRIPTS)
def test_so_is_that_of_a_script(set_up):
    predicted, measured = compare_script(set_up)
    assert predicted == pytest.approx(measured, rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SETUPS | OFFLOADED)
def test_the_peak_is_within_5_percent_of_max_memory_allocated(name):
    setup = (SETUPS | OFFLOADED)[name]
    if setup.bf16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no fused attention in bf16")
    # Large enough that CUDA's rounding of each block, by up to 1 MiB, does not count.
    size, length = setup.batch
    setup = replace(setup, width=4 * setup.width, batch=(4 * size, length))
    predicted, measured = compare(setup, on="cuda")
    assert predicted == pytest.approx(measured, rel=0.05)
