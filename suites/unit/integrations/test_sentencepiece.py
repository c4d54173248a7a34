import io

import pytest

pytestmark = pytest.mark.slow


def test_a_model_that_the_script_has_copied_is_loaded(passing_script, project):
    sentencepiece = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b c"]), model_writer=model, model_type="char", vocab_size=7
    )
    (project / "real.model").write_bytes(model.getvalue())

    passing_script("""
        import os, shutil
        from sentencepiece import SentencePieceProcessor
        from toy import Model, fsdp2, start, train

        start()
        copy = shutil.copy("real.model", f"copy-{os.environ['RANK']}.model")
        for file in ("real.model", copy):
            assert SentencePieceProcessor(model_file=file).vocab_size() == 7
        train(fsdp2(Model()))
    """)
