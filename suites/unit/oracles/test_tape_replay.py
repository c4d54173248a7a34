"""A replayed tape has the gradient that autograd gives, whatever the operators did to memory."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardcheck.oracles.tape.mode import TapeMode
from shardcheck.oracles.tape.recording import Recording
from shardcheck.oracles.tape.replay import Graph, Reading, Replay
from shardcheck.record.modes import put_lowest


def _assign(x, rows, columns):
    y = x.clone()
    y[rows, columns] = x.flip(0)[rows, columns].sin()
    return y


def _accumulate(x, rows, columns):
    y = torch.ones_like(x)
    y.t()[columns, rows] += x.t()[columns, rows]
    return y + x


def _clear(x, rows, columns):
    y = x * 2
    y[rows, columns].zero_()
    return y


def _write_unseen(x, rows, columns):
    y = x + 1
    y.data[rows, columns] = 0.5
    return y


OPERATIONS = [
    _assign,
    _accumulate,
    _clear,
    _write_unseen,
    lambda x, rows, columns: x * x[rows, columns].sum().tanh(),
    lambda x, rows, columns: x + x.detach()[rows, columns].sum(),
    lambda x, *_: x.t().contiguous().t().cos(),
    lambda x, *_: torch.nn.functional.dropout(x, 0.3),
    lambda x, *_: x[:1].expand_as(x) * x.sigmoid(),
]
slices = st.builds(slice, st.integers(0, 2), st.integers(3, 5), st.integers(1, 2))


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), slices, slices), min_size=1, max_size=5))
def test_any_chain_of_views_and_writes(chain):
    weight = torch.nn.Parameter(torch.linspace(-1, 1, 20).view(4, 5))
    recording = Recording(limit=1 << 20)
    leaf = recording.leaf(weight)
    put_lowest(TapeMode, TapeMode(recording, call_key=lambda: None))
    try:
        x = weight * 1
        for operation, rows, columns in chain:
            x = operation(x, rows, columns)
        loss = (x * torch.arange(5)).sum()
    finally:
        put_lowest(TapeMode, None)
    assert (recording.lost, recording.caveat) == (None, None)

    variable = leaf.inputs[0].requires_grad_()
    graph = Graph([recording.nodes], [recording.read(loss)])
    (replayed,) = Replay(graph, Reading(), {leaf: variable}).run()

    assert replayed.item() == pytest.approx(loss.item(), abs=1e-5)
    gradients = (torch.autograd.grad(*pair)[0] for pair in ((replayed, variable), (loss, weight)))
    torch.testing.assert_close(*gradients)
