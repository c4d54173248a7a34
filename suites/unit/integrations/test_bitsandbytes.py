"""Quantised layers train for real, and their packed weights are compared as bytes."""

import pytest

from fixtures.scripts import check

pytest.importorskip("bitsandbytes")


@pytest.mark.parametrize("set_up", ["packed", "packed_fsdp1", "stored_in_bf16"])
def test_packed_bytes_that_read_as_nan_are_no_fault(set_up):
    report = check("quantised.py", set_up, steps=3)

    assert report.ok, str(report)


def test_one_changed_bit_of_a_packed_weight_is_found():
    report = check("quantised.py", "one_bit_of_each_shard", steps=3)

    assert report.verdict == "fail"
    assert {name for each in report.findings for name in each.parameters} >= {
        "blocks.0.base.weight"
    }


def test_a_precision_policy_that_casts_packed_bytes_fails():
    assert check("quantised.py", "stored_in_fp16", steps=3).verdict == "fail"


@pytest.mark.parametrize(("storage", "verdict"), [("float32", "pass"), ("uint8", "fail")])
def test_a_tiny_model_is_quantised_too(tmp_path, storage, verdict):
    pytest.importorskip("transformers").LlamaConfig(vocab_size=100).save_pretrained(tmp_path)
    report = check("quantised.py", "pretrained", tmp_path, storage, shrink=True, steps=2)

    assert report.verdict == verdict, str(report)
    assert "Linear4bit" in report.output
    assert ("Must flatten tensors with uniform dtype" in str(report)) == (verdict == "fail")


def test_an_optimizer_that_cannot_take_dtensors_is_not_blamed_on_the_forward():
    report = check("quantised.py", "eight_bit_adam", steps=2)

    assert report.verdict == "fail"
    assert "bypassed-forward" not in report.causes
