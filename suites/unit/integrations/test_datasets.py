import pytest

pytestmark = pytest.mark.slow


def test_the_cache_is_kept_and_a_saved_dataset_is_not(passing_script, project, tmp_path):
    pytest.importorskip("datasets")
    (project / "data.txt").write_text("a\nbb\n")

    passing_script("""
        import os
        from datasets import Dataset, load_from_disk
        from toy import Model, fsdp2, start, train

        start()
        folder = f"saved-{os.environ['RANK']}"
        Dataset.from_text("data.txt").save_to_disk(folder)
        lengths = load_from_disk(folder).map(lambda row: {"length": len(row["text"])})
        assert list(lengths["length"]) == [1, 2]
        train(fsdp2(Model()))
    """)

    assert list((tmp_path / "cache").rglob("*.arrow"))
