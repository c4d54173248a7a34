"""The functions with which torch, NumPy and Python draw random numbers."""

import random

import numpy as np
import torch
from torch import Tensor

from shardcheck.fake_cuda.devices import patch_factory
from shardcheck.patching import Function, around, override_builtin, patch

_NUMPY_VALUES = ("beta", "lognormal", "normal", "random", "standard_normal", "uniform")
_NUMPY_LEGACY_VALUES = (*_NUMPY_VALUES, "rand", "randint", "randn", "random_sample")
_NUMPY_ORDERS = ("choice", "permutation", "shuffle")


def patch_value_draws(wrapper: Function) -> None:
    """Puts `wrapper` around the functions that return random values."""
    for name in ("normal", "rand", "randint", "randn", "rand_like", "randint_like", "randn_like"):
        patch_factory(name, wrapper)
    for name in ("exponential_", "log_normal_", "normal_", "random_", "uniform_"):
        patch(Tensor, name, wrapper)
    _patch_numpy(_NUMPY_LEGACY_VALUES, (*_NUMPY_VALUES, "integers"), wrapper)
    _patch_python(
        ("choice", "choices", "gauss", "randint", "random", "randrange", "uniform"), wrapper
    )


def patch_order_draws(wrapper: Function) -> None:
    """Puts `wrapper` around the functions that shuffle, or pick a random subset."""
    for name in ("multinomial", "randperm"):
        patch_factory(name, wrapper)
    _patch_numpy(_NUMPY_ORDERS, _NUMPY_ORDERS, wrapper)
    _patch_python(("sample", "shuffle"), wrapper)


def seed_generators(owner: object) -> None:
    """Seeds the global generators on the CPU, and those among the attributes of `owner`."""
    np.random.seed(0)
    random.seed(0)
    for each in (torch.default_generator, *getattr(owner, "__dict__", {}).values()):
        if isinstance(each, torch.Generator):
            each.manual_seed(0)
        elif isinstance(each, np.random.Generator):
            each.bit_generator.state = type(each.bit_generator)(0).state
        elif isinstance(each, np.random.RandomState | random.Random):
            each.seed(0)


def _patch_numpy(legacy: tuple[str, ...], modern: tuple[str, ...], wrapper: Function) -> None:
    for name in legacy:
        patch(np.random, name, wrapper)
    for kind, names in ((np.random.RandomState, legacy), (np.random.Generator, modern)):
        for name in names:
            override_builtin(kind, name, around(getattr(kind, name), wrapper))


def _patch_python(names: tuple[str, ...], wrapper: Function) -> None:
    # The module's functions are methods of a hidden instance, which are bound already.
    for name in names:
        patch(random, name, wrapper)
        patch(random.Random, name, wrapper)
