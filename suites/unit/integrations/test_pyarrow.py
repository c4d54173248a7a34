import pytest

pytestmark = pytest.mark.slow


def test_a_memory_map_reads_and_edits_the_overlay(passing_script, project):
    pytest.importorskip("pyarrow")
    (project / "real.bin").write_bytes(b"precious")

    passing_script("""
        import os
        from pathlib import Path
        import pyarrow
        from toy import Model, fsdp2, start, train

        start()
        new = f"new-{os.environ['RANK']}.bin"
        Path(new).write_bytes(b"written")
        assert pyarrow.memory_map(new).read() == b"written"
        with pyarrow.memory_map("real.bin", "r+") as real:
            real.write(b"spe")
        assert Path("real.bin").read_bytes() == b"specious"
        train(fsdp2(Model()))
    """)
