"""Which arguments of a constructor are shrunk, and which are left alone."""

from argparse import Namespace
from dataclasses import dataclass
from typing import NamedTuple

import pytest
from torch import nn

from shardcheck import BadInput
from shardcheck.shrink.overrides import parse_overrides
from shardcheck.shrink.shrinker import Shrinker


def shrink(arguments, overrides=None, as_config=True):
    """The arguments that a constructor would get."""
    shrinker = Shrinker(overrides or {}, print, print, pytest.fail)
    return arguments | shrinker.tiny_arguments(nn.Module(), arguments, as_config, {})


@dataclass(frozen=True, slots=True)
class Frozen:
    n_embd: int = 768
    n_layer: int = 12


class PlainConfig:
    n_embd, n_layer = 768, 12


class TupleConfig(NamedTuple):
    n_embd: int = 768
    n_layer: int = 12


@pytest.mark.parametrize(
    "make", [Frozen, PlainConfig, TupleConfig, lambda: Namespace(n_embd=768, n_layer=12)]
)
def test_any_kind_of_config_is_shrunk(make):
    tiny = shrink({"config": make()})["config"]

    assert (tiny.n_embd, tiny.n_layer) == (32, 2)
    assert make().n_embd == 768


@pytest.mark.parametrize("shared", ["kvheads", "n_kv_head", "n_kv_heads", "num_heads_kv"])
@pytest.mark.parametrize(("full", "tiny"), [(32, 4), (8, 2)])
def test_key_value_heads_still_divide_the_heads(shared, full, tiny):
    config = shrink({"config": {"dim": 4096, "nlayers": 32, "nheads": 32, shared: full}})["config"]

    assert (config["nheads"], config[shared]) == (4, tiny)


@pytest.mark.parametrize("name", ["num_frozen_layers", "freeze_layers", "n_trainable_layers"])
def test_a_partly_frozen_model_keeps_a_layer_of_each_kind(name):
    config = shrink({"config": {"dim": 64, "n_layers": 12, name: 8}})["config"]

    assert (config["n_layers"], config[name]) == (2, 1)


def test_post_init_follows_the_sizes_and_does_not_scale_the_training_again():
    @dataclass
    class Scaled:
        dim: int = 64
        n_layers: int = 4
        accumulation: int = 4

        def __post_init__(self):
            self.accumulation //= 2
            self.scale = self.dim**-0.5

    config = shrink({"config": Scaled()})["config"]

    assert (config.accumulation, config.scale) == (2, 32**-0.5)


def test_inputs_and_training_settings_beside_the_sizes_stay():
    spared = {
        "vocab_size": 50304,
        "block_size": 1024,
        "max_seq_len": 2048,
        "image_size": 224,
        "in_channels": 80,
        "input_dim": 784,
        "output_size": 1000,
        "batch_size": 64,
        "eval_interval": 2000,
        "inner_steps": 500,
        "lora_rank": 64,
        "data": {"dim": 784},
    }
    config = {"dim": 512, "depth": 12, "heads": 8, "moe_layer_freq": 4, **spared}
    shrink({"config": config})

    assert config == {"dim": 32, "depth": 2, "heads": 4, "moe_layer_freq": 2, **spared}
    assert config["data"] == {"dim": 784}


def test_a_width_without_a_depth_is_no_architecture():
    assert vars(shrink({"args": Namespace(dim=784, batch_size=64)})["args"])["dim"] == 784


def test_plain_arguments_are_shrunk_only_for_the_outermost_module():
    arguments = {"dim": 512, "depth": 12}

    assert shrink(arguments) == {"dim": 32, "depth": 2}
    assert shrink(arguments, as_config=False) == arguments


def test_dense_and_expert_layers_both_survive():
    experts = {"num_experts": 256, "top_k": 8}
    config = {"dim": 7168, "n_layers": 61, "n_dense_layers": 3, "moe_args": experts}
    shrink({"config": config})

    assert (config["n_layers"], config["n_dense_layers"]) == (2, 1)
    assert experts == {"num_experts": 4, "top_k": 2}


def test_a_dotted_override_names_one_of_several_configs():
    config = {"text": {"d": 512}, "vision": {"d": 768}, "data": {"d": 784}}
    shrink({"config": config}, {"d": 16, "vision.d": 24})

    assert config == {"text": {"d": 16}, "vision": {"d": 24}, "data": {"d": 784}}


def test_the_values_of_the_flag_are_literals_or_strings():
    given = ["a=2", "b.c=[1, 2]", "d=false", "e=gelu"]

    assert parse_overrides(given) == {"a": 2, "b.c": [1, 2], "d": False, "e": "gelu"}


@pytest.mark.parametrize("assignment", ["dim", "dim=", "=3", "a b=3"])
def test_a_malformed_flag_is_refused(assignment):
    with pytest.raises(BadInput, match="not NAME=VALUE"):
        parse_overrides([assignment])
