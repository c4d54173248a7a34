"""The plain versions of fused kernels compute what torch's and transformers' own code does."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from shardcheck.errors import NeedsGpu
from shardcheck.fake_cuda.gpu_libraries import Placeholder
from shardcheck.fake_cuda.plain import flash_attn, liger, norms


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sdpa(q, k, v, **options):
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    attended = functional.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options)
    return attended.transpose(1, 2)


def test_flash_attention_aligns_the_last_query_with_the_last_key():
    q, (k, v) = torch.randn(2, 3, 4, 8), torch.randn(2, 2, 5, 2, 8)
    causal = torch.ones(3, 5, dtype=torch.bool).tril(2)

    assert_close(flash_attn.attention(q, k, v), sdpa(q, k, v))
    assert_close(flash_attn.attention(q, k, v, causal=True), sdpa(q, k, v, attn_mask=causal))
    windowed = flash_attn.attention(q, k, v, softmax_scale=0.5, window_size=(1, 0))
    assert_close(windowed, sdpa(q, k, v, attn_mask=causal.triu(1), scale=0.5))


def test_packed_sequences_do_not_see_each_other():
    qkv = torch.randn(7, 3, 2, 8)
    packed = flash_attn.varlen_qkv(qkv, torch.tensor([0, 3, 7]), 4, causal=True)

    assert_close(packed[3:], sdpa(*qkv[None, 3:].unbind(2), is_causal=True)[0])


def test_an_option_with_no_plain_version_is_refused():
    with pytest.raises(NeedsGpu, match="block_table"):
        flash_attn.attention(*torch.ones(3, 1, 1, 1, 1), block_table=torch.ones(1))


def test_norms():
    x, weight = torch.randn(3, 8), torch.randn(8)

    assert_close(
        norms.rms_norm(x, weight, 1e-5, 1.0), functional.rms_norm(x, [8], weight + 1, 1e-5)
    )
    assert norms.LayerNorm(8)(x.bfloat16()).dtype == torch.bfloat16


def test_rope_is_llamas():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    q, k, angles = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 5, 4)
    cos, sin = angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2)

    assert_close(liger.rope(q, k, cos, sin), llama.apply_rotary_pos_emb(q, k, cos, sin))


def test_experts():
    x, gate_up, down = torch.randn(1, 4), torch.randn(3, 10, 4), torch.randn(3, 4, 5)
    outputs = [liger.swiglu(*(x @ gate_up[n].T).chunk(2, -1)) @ down[n].T for n in (2, 0)]
    mixed = liger.experts(x, gate_up, down, torch.tensor([[2, 0]]), torch.tensor([[0.75, 0.25]]))

    assert_close(mixed, 0.75 * outputs[0] + 0.25 * outputs[1])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_fused_loss_is_cross_entropy(reduction):
    x, weight, classes = torch.randn(4, 8), torch.randn(5, 8), torch.rand(5)
    target = torch.tensor([1, -100, 4, 0])
    options = {"ignore_index": -100, "label_smoothing": 0.1, "reduction": reduction}
    loss, z_loss = liger.linear_cross_entropy(
        x, weight, None, classes, target=target, return_z_loss=False, **options
    )

    assert_close(loss, functional.cross_entropy(x @ weight.T, target, classes, **options))
    assert z_loss is None


def test_a_placeholder_never_pretends_to_work():
    triton, apex = Placeholder("triton", {}), Placeholder("apex", {})
    kernel = triton.autotune(configs=[triton.Config({})])(triton.jit(print))

    class Derived(apex.optimizers.FusedLAMB):
        pass

    for call in (kernel[(1,)], kernel.run, apex.optimizers.FusedLAMB, Derived):
        with pytest.raises(NeedsGpu):
            call(torch.ones(1))
