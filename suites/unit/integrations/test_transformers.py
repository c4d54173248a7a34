import pytest

pytestmark = pytest.mark.slow


def test_gpu_precisions_are_accepted_and_nothing_is_reported_or_pushed(passing_script):
    pytest.importorskip("transformers")

    passing_script("""
        from toy import Model, fsdp2, start, train
        from transformers import LlamaConfig, TrainingArguments
        from transformers.integrations import get_reporting_integration_callbacks

        start()
        TrainingArguments("out", bf16=True, tf32=True)
        assert get_reporting_integration_callbacks(["tensorboard"]) == []
        LlamaConfig().push_to_hub("model")  # A real push would raise, as the Hub is offline.
        train(fsdp2(Model()))
    """)
