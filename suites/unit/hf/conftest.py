import pytest

from fixtures.versions import FSDP2_IN_ACCELERATE, TRAINER_READS_THE_WHOLE_FILE, needs

WRITTEN_FOR = {
    "fsdp2.yaml": FSDP2_IN_ACCELERATE,
    "fsdp2-hybrid.yaml": "accelerate>=1.10",
    "trainer.json": TRAINER_READS_THE_WHOLE_FILE,
}


def pytest_itemcollected(item: pytest.Item) -> None:
    """Skips a test whose parameter is a config that an older library reads otherwise."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    for name, requirement in WRITTEN_FOR.items():
        if name in parameters:
            item.add_marker(needs(requirement))
