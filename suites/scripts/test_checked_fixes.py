"""A change of configuration is offered in the framework's words, and only once it has passed."""

import json
import re

import pytest

from fixtures.scripts import check
from fixtures.versions import FSDP2_IN_ACCELERATE, needs

SCRIPT = "misconfigured.py"
NO_WRAP = (
    "distributed_type: FSDP\nfsdp_config:\n  fsdp_version: 2\n  fsdp_auto_wrap_policy: NO_WRAP\n"
)

pytestmark = needs(FSDP2_IN_ACCELERATE)


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "fsdp.yaml").write_text(NO_WRAP)
    return path


@pytest.mark.slow
def test_an_accelerate_config_gets_the_lines_that_mend_it(config):
    report = check(SCRIPT, "wraps_nothing", config=config)

    (finding,) = report.findings
    assert (finding.cause, finding.to_dict()["fix_checked"]) == ("single-unit", True)
    lines = re.findall(r"fsdp_\w+: \w+", finding.fix)
    assert lines[1] == "fsdp_transformer_layer_cls_to_wrap: Block"
    config.write_text(NO_WRAP.replace("fsdp_auto_wrap_policy: NO_WRAP", "\n  ".join(lines)))
    assert check(SCRIPT, "wraps_nothing", config=config, strict=True).ok


def test_a_plugin_gets_the_argument_that_mends_it():
    report = check(SCRIPT, "flattens_frozen_weights")

    (finding,) = report.findings
    assert (finding.cause, finding.fix_checked) == ("mixed-unit", True)
    assert finding.fix == (
        "pass use_orig_params=True to FullyShardedDataParallelPlugin (checked: passes)."
    )


@pytest.mark.slow
def test_no_setting_is_offered_for_a_fault_that_it_does_not_mend(config):
    report = check(SCRIPT, "has_a_fault_in_its_code", config=config)

    assert report.verdict == "fail"
    assert not any(finding.fix_checked for finding in report.findings)
    assert "fsdp_auto_wrap_policy" not in str(report.findings)


@pytest.mark.slow
@needs("transformers>=5.27")
def test_trainer_gets_the_keys_of_its_fsdp_config():
    report = check(SCRIPT, "leaves_bert_to_trainers_default")

    (finding,) = report.findings
    assert (finding.cause, finding.fix_checked) == ("wrap-order", True)
    pairs = re.search(r"set (.*) \(checked: passes\)", finding.fix)[1].replace(' and "', ', "')
    assert json.loads(f"{{{pairs}}}")["transformer_layer_cls_to_wrap"] == ["BertLayer"]
    assert check(SCRIPT, "leaves_bert_to_trainers_default", f"{{{pairs}}}").ok
