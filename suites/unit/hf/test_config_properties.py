"""Whatever a config holds, it is read or refused; no other exception gets out."""

import contextlib
import json

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.configs import CONFIGS
from shardcheck import BadInput
from shardcheck.hf.config.formats import ACCELERATE, TRAINER, edited
from shardcheck.hf.config.launcher import top_level_keys
from shardcheck.hf.config.reading import read_config

WORDS = ["", "no", "auto", "FSDP", "1e8", "A,B", "HYBRID_SHARD", "SIZE_BASED_WRAP"]
VALUES = st.sampled_from([None, True, False, -1, 0, 1, 3, 10**12, 2.5, [], ["A"], [1], {}, {1: 2}])
ODD_NAMES = [7, None, "unknown"]
KEYS = {
    "fsdp1-hybrid.yaml": [
        *((name,) for name in [*top_level_keys(), *ODD_NAMES]),
        *(("fsdp_config", name) for name in [*ACCELERATE.known_keys(), *ODD_NAMES]),
    ],
    "fsdp2-hybrid.yaml": [
        *((name,) for name in top_level_keys()),
        *(("parallelism_config", name) for name in [*ACCELERATE.known_keys(), *ODD_NAMES]),
    ],
    "trainer.json": [(name,) for name in TRAINER.known_keys()],
}


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(KEYS)), st.sampled_from([None, 1, 2]), st.data())
def test_any_value_at_any_key_is_read_or_refused(tmp_path_factory, name, fsdp, draws):
    content = yaml.safe_load((CONFIGS / name).read_text())
    changes = st.tuples(st.sampled_from(KEYS[name]), VALUES | st.sampled_from(WORDS))
    for key, value in draws.draw(st.lists(changes, min_size=1, max_size=2)):
        content = edited(content, key, value)
    path = tmp_path_factory.getbasetemp() / name
    dump = json.dumps if name.endswith(".json") else yaml.safe_dump
    path.write_text(dump(content, sort_keys=False))
    with contextlib.suppress(BadInput):
        config = read_config(path, fsdp=fsdp)
        # At most two ranks along each of a mesh's four dimensions.
        assert 1 <= config.world_size <= 16
        assert all(isinstance(value, str) for value in config.environment.values())
