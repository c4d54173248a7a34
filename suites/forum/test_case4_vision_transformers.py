"""Forum case 4: an `nn.Sequential` embedding does not break FSDP; calling it from outside does."""

import itertools

import pytest
import torch

from fixtures.forum import vision
from fixtures.forum.vision import CaiT, CrossViT, DeepViT, PatchEmbedding, sequential_embedding
from shardcheck import assert_parity, verify

BY_DEFAULT = [
    (DeepViT, sequential_embedding, None, 2),
    (CrossViT, PatchEmbedding, torch.bfloat16, 2),
    (CaiT, PatchEmbedding, None, 3),
]
EVERY_FORM = itertools.product(
    (DeepViT, CrossViT, CaiT),
    (sequential_embedding, PatchEmbedding),
    (None, torch.bfloat16),
    (2, 3),
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "embedding", "dtype", "ranks"),
    [
        pytest.param(*form, marks=() if form in BY_DEFAULT else pytest.mark.slow)
        for form in EVERY_FORM
    ],
)
def test_both_forms_are_correct(family, embedding, dtype, ranks):
    report = assert_parity(
        vision.trained(family, embedding, dtype=dtype), world_size=ranks, steps=3
    )
    assert not report.findings
    assert report.exact or ranks == 3
    is_a_unit = any(group.kind == "PatchEmbedding" for group in report.plan.units)
    assert is_a_unit == (embedding is PatchEmbedding)


@pytest.mark.parametrize(
    ("wrap", "error"),
    [(vision.fsdp1, "RuntimeError"), (vision.fsdp2, "mixed torch.Tensor and DTensor")],
)
def test_a_module_that_is_no_unit_cannot_be_called_from_outside(wrap, error):
    (finding,) = verify(vision.called_from_outside(wrap)).findings
    assert finding.cause == "bypassed-forward"
    assert finding.parameters[0] == "embedding.1.weight"
    assert error in finding.traceback
