"""Gives both runs of a script the same random data, however little the script seeds."""

import itertools
import random
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from shardcheck.fake_cuda.devices import patch_factory
from shardcheck.patching import Function, caller, override, patch, patched
from shardcheck.patching.user_code import runs_users_code

_DRAWS = (
    *("bernoulli", "multinomial", "normal", "rand", "randint", "randn", "randperm"),
    *("rand_like", "randint_like", "randn_like"),
)
"""The functions of torch with which scripts make up random data."""


def repeat_entropy(rank: int) -> None:
    """Gives generators that would seed themselves from OS entropy a seed that both runs share."""
    count = itertools.count()

    def entropy(bits: int = 63) -> int:
        worker = data.get_worker_info()
        return random.Random(f"{rank} {worker and worker.seed} {next(count)}").getrandbits(bits)

    def seed_torch() -> int:
        return torch.manual_seed(entropy()).initial_seed()

    @patched(random.Random, "seed")
    def seed_python(original: Function, generator: Any, a: Any = None, version: int = 2) -> None:
        frame = caller(sys._getframe())
        while frame.f_globals is vars(random) and frame.f_back:
            frame = frame.f_back
        # Libraries keep real entropy, because they use their generators for unique file names.
        original(generator, entropy() if a is None and runs_users_code(frame) else a, version)

    # `random.seed` is a method of a hidden instance, and was bound before the patch above.
    override(random, "seed", vars(random)["_inst"].seed)
    override(np.random.bit_generator, "randbits", entropy)
    override(torch, "seed", seed_torch)
    override(torch.random, "seed", seed_torch)


def announce_draws(on_draw: Callable[[], None]) -> None:
    """Calls `on_draw` before the first random numbers that each line of the script draws.

    A sharded model consumes other random numbers than an unsharded one while it initialises. So
    random data drawn afterwards is equal in both runs only if the reference takes over the FSDP
    run's RNG state at that point.
    """
    seen: set[tuple[int, ...]] = set()

    def draw(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        frame = caller(sys._getframe())
        if runs_users_code(frame):
            lines = tuple(line for _, line in traceback.walk_stack(frame))
            if lines not in seen:
                seen.add(lines)
                on_draw()
        return original(*args, **kwargs)

    for name in _DRAWS:
        patch_factory(name, draw)
    patch(data, "random_split", draw)
