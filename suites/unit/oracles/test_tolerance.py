"""Each term of the tolerances, from both sides.

Every test sets up a case that one term alone must cover. Rounding that is really measured has to
stay inside. An error of two or three times the size in docs/how-it-works.md has to be outside, and
is written here as a number, so that it cannot grow with the tolerance.
"""

import numpy as np
import pytest
import torch

from fixtures.versions import needs
from shardcheck.oracles.reference.tolerance import (
    GradientScale,
    clipping_noise,
    gradient_tolerance,
    kernel_noise,
    optimizer_noise,
    update_tolerance,
)
from shardcheck.record.oracle import coarsest

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
ELEMENTS, TOKENS = 256, 4096


def normal(*shape, seed=0):
    """From NumPy, whose numbers do not depend on the CPU or on the version of torch."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(shape)).float()


def in_turn(terms):
    """Adds the rows one by one, and so rounds after each. torch's own sum would not."""
    if terms.dtype == FP32:
        return torch.from_numpy(np.cumsum(terms.numpy(), axis=0, dtype=np.float32)[-1])
    return sum(terms[1:], start=terms[0])


def norm(tensor):
    return tensor.double().norm().item()


def distance(left, right):
    return norm(left.double() - right.double())


def reordering_error(terms):
    return distance(in_turn(terms), in_turn(terms.flip(0)))


def allowed(*, ranks=1, compute=FP32, reduce=FP32, **sizes):
    sizes = {"norm": 0.0, "summands": 0.0, "neighbours": 0.0, "model": 0.0} | sizes
    return gradient_tolerance(GradientScale(ELEMENTS, **sizes), ranks, compute, reduce)


def rms(tensor):
    return norm(tensor) / tensor.numel() ** 0.5


@pytest.mark.parametrize(
    ("dtype", "ranks", "error"),
    [(BF16, 2, 0.016), (BF16, 3, 0.04), (BF16, 8, 0.1), (BF16, 64, 0.3), (FP16, 3, 0.005)],
)
def test_averaging_over_ranks_may_round_once_for_each_addition(dtype, ranks, error):
    own = normal(ELEMENTS, seed=1) + normal(ranks, ELEMENTS)
    mean, summands = own.double().mean(0), own.norm(dim=1).mean().item()
    parts = (own / ranks).to(dtype)
    rounding = max(reordering_error(parts), distance(in_turn(parts), parts.double().sum(0)))
    tolerance = allowed(ranks=ranks, reduce=dtype, norm=norm(mean), summands=summands)
    assert 0 < rounding <= tolerance < error * summands


def test_averaging_in_fp32_in_another_order_stays_inside():
    own = normal(8, ELEMENTS)
    summands = own.norm(dim=1).mean().item()
    tolerance = allowed(ranks=8, norm=norm(own.mean(0)), summands=summands)
    assert 0 < reordering_error(own / 8) <= tolerance < 4e-5 * summands


def test_tiny_gradients_in_fp16_may_round_to_the_nearest_subnormal_number():
    own = 2e-7 * normal(3, ELEMENTS)
    mean, summands = own.double().mean(0), own.norm(dim=1).mean().item()
    rounding = distance(in_turn((own / 3).to(FP16)), mean)
    tolerance = allowed(ranks=3, reduce=FP16, norm=norm(mean), summands=summands)
    assert 0 < rounding <= tolerance < norm(torch.full((ELEMENTS,), 3e-7))


def test_an_fp32_kernel_may_sum_a_batch_in_another_order():
    terms = normal(TOKENS, ELEMENTS)
    size = norm(terms.sum(0))
    assert 0 < reordering_error(terms) <= allowed(norm=size) < 4e-5 * size


@pytest.mark.parametrize(("dtype", "error"), [(BF16, 0.02), (FP16, 0.0025)])
def test_a_16_bit_kernel_may_sum_a_batch_in_two_halves(dtype, error):
    terms = normal(TOKENS, ELEMENTS).to(dtype).float()
    at_once, (first, second) = terms.sum(0).to(dtype), terms.chunk(2)
    in_halves = first.sum(0).to(dtype) + second.sum(0).to(dtype)
    size = norm(at_once)
    assert 0 < distance(at_once, in_halves) <= allowed(compute=dtype, norm=size) < error * size


def test_the_ranks_rounding_remains_where_their_gradients_cancel():
    terms = normal(TOKENS, ELEMENTS)
    first, second = in_turn(terms), in_turn(-terms.flip(0))
    summands = norm(first)
    rounding = norm((first + second) / 2)
    assert 0 < rounding <= allowed(ranks=2, summands=summands) < 4e-5 * summands


def cancelling(tokens):
    """The gradients of a layer's bias and weight when a softmax over the tokens follows it."""
    terms = normal(tokens, ELEMENTS).double()
    terms = (terms - terms.mean(0)).float()
    return in_turn(terms), terms.T @ normal(tokens, 16, seed=1)


def test_a_gradient_that_is_truly_zero_has_the_noise_of_its_neighbours():
    bias, weight = cancelling(TOKENS)
    error = torch.full((ELEMENTS,), 4e-5 * rms(weight))
    assert 0 < norm(bias) <= allowed(norm=norm(bias), neighbours=rms(weight)) < norm(error)


def test_a_module_whose_gradients_are_all_truly_zero_has_the_last_bit_of_the_models():
    bias, elsewhere = cancelling(8)
    error = torch.full((ELEMENTS,), 3e-7 * rms(elsewhere))
    assert 0 < norm(bias) <= allowed(norm=norm(bias), model=rms(elsewhere)) < norm(error)


def norms_in_two_orders(numel):
    """Of 16 tensors."""
    squares = normal(numel, 16).square()
    return in_turn(squares).sqrt(), in_turn(squares.flip(0)).sqrt()


@pytest.mark.parametrize(("numel", "error"), [(2**8, 5e-6), (2**16, 8e-5)])
def test_the_norm_for_clipping_may_be_summed_in_another_order(numel, error):
    first, second = norms_in_two_orders(numel)
    rounding = (first.double() / second - 1).abs().max().item()
    assert 0 < rounding <= clipping_noise(numel) < error


@pytest.mark.parametrize(("dtype", "error"), [(FP32, 3e-7), (BF16, 0.02)])
def test_a_small_update_may_round_the_last_bit_of_the_weight(dtype, error):
    weight = normal(ELEMENTS).to(dtype)
    # A few times the last bit, in two parts: the weight decay, and the step itself.
    parts = (1e-6 if dtype == FP32 else 4e-3) * normal(2, ELEMENTS, seed=1).to(dtype)
    rounding = distance(weight - parts[0] - parts[1], weight - (parts[0] + parts[1]))
    tolerance = update_tolerance(norm(weight), norm(parts.sum(0)), dtype, noise=0.0)
    assert 0 < rounding <= tolerance < error * norm(weight)


def test_an_optimizer_may_divide_an_update_by_a_norm_that_is_summed_in_another_order():
    first, second = (1 / norms for norms in norms_in_two_orders(2**16))
    tolerance = update_tolerance(0.0, norm(first), FP32, noise=0.0)
    assert 0 < distance(first, second) <= tolerance < 1.5e-4 * norm(first)


def orthogonalised(gradient, muon, ranks):
    """Muon's iteration, with each rank's part of a product rounded before they are added."""
    a, b, c = muon.defaults["ns_coefficients"]
    update = (gradient / gradient.norm()).to(BF16)
    for _ in range(muon.defaults["ns_steps"]):
        gram = sum(part @ part.T for part in update.chunk(ranks, dim=1))
        update = a * update + (b * gram + c * gram @ gram) @ update
    return update


@needs("torch>=2.9")
def test_muon_may_amplify_its_rounding_but_not_lose_its_update():
    muon = torch.optim.Muon([torch.nn.Parameter(torch.zeros(16, 32))])
    gradient = normal(16, 4) @ normal(4, 32, seed=1) + 0.01 * normal(16, 32, seed=2)
    whole, sharded = (orthogonalised(gradient, muon, ranks) for ranks in (1, 2))
    tolerance = update_tolerance(0.0, norm(whole), FP32, optimizer_noise(muon))
    assert 0 < distance(whole, sharded) <= tolerance < norm(whole)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adafactor])
def test_no_other_optimizer_has_such_an_allowance(kind):
    assert optimizer_noise(kind([torch.nn.Parameter(torch.zeros(2, 2))])) == 0


def test_where_there_is_no_gradient_in_the_model_next_to_nothing_is_allowed():
    assert allowed(ranks=4) < 1e-40


def test_the_type_with_the_fewest_digits_is_the_coarsest():
    assert coarsest(torch.float64, FP32) == FP32
    assert coarsest(FP16, BF16, FP32, torch.int64) == BF16


def test_fp64_is_given_the_noise_of_fp32():
    assert kernel_noise(torch.float64) == kernel_noise(FP32)
