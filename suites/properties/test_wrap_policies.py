from dataclasses import replace

import pytest
import torch
from hypothesis import find, given, settings
from torch import nn

from fixtures.models import Decoder
from fixtures.sharding import Kit
from shardcheck import assert_parity
from shardcheck.strategies import WrapPolicy, wrap_policies

many = settings(max_examples=100)


@many
@given(wrap_policies(Decoder(tied=True), exclude=["layers.1*"]))
def test_no_unit_splits_a_tie_is_a_container_or_is_excluded(policy):
    assert not {"embed", "head", "layers", "layers.1", "layers.1.key"} & set(policy.units)


@many
@given(wrap_policies(nn.TransformerEncoderLayer(4, 2, 8).requires_grad_(False), world_size=3))
def test_it_respects_what_the_model_and_the_ranks_allow(policy):
    assert "self_attn.out_proj" not in policy.units
    assert (policy.replicas, policy.use_orig_params) == (1, True)


def test_a_failure_shrinks_to_the_unit_that_matters():
    policies = wrap_policies(Decoder(), world_size=4)
    policy = find(policies, lambda each: "layers.0.key" in each.units, settings=many)
    assert (policy.units, policy.version, policy.precision) == (("layers.0.key",), 2, "fp32")


class Retying(Decoder):
    tie_weights = Decoder.tie


@many
@given(wrap_policies(Retying(tied=True).to("meta")))
def test_no_unit_splits_a_tie_that_the_meta_device_has_lost(policy):
    assert not {"embed", "head"} & set(policy.units)


def meta_decoder():
    with torch.device("meta"):
        return Decoder(tied=True)


@pytest.mark.parametrize("version", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_a_policy_trains_a_model_that_is_built_on_the_meta_device(version):
    policy = WrapPolicy(("layers.0", "layers.1"), version=version)

    assert_parity(replace(Kit().scenario(model=meta_decoder), wrap=policy), steps=2, strict=True)


@pytest.mark.slow
def test_a_policy_trains_a_transformers_model_on_the_meta_device():
    transformers = pytest.importorskip("transformers", minversion="5.0")

    def model():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32}
        config = transformers.LlamaConfig(
            **sizes, num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True
        )
        with torch.device("meta"):
            return transformers.LlamaForCausalLM(config)

    def loss(model, batch):
        return model(batch["tokens"], labels=batch["tokens"]).loss

    scenario = Kit().scenario(model=model, loss=loss)
    assert_parity(replace(scenario, wrap=WrapPolicy(("model.layers.0",))), steps=2)
