"""What each collective computes, as plain operators on all the ranks' tensors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardcheck.oracles.tape.graph import CannotFollow, Exchange

# In the order of `ReduceOp`'s values: SUM, AVG, PRODUCT, MIN, MAX.
_REDUCTIONS = (torch.sum, torch.mean, torch.prod, torch.amin, torch.amax)


class Call(NamedTuple):
    """One collective, as one of its ranks sees it."""

    me: int
    """That rank's index in the group."""
    nodes: Sequence[Exchange]
    sent: Sequence[Sequence[Tensor]]
    """The inputs of each member. Where only the root sends, just the root's."""

    def reduce(self, parts: Sequence[Tensor]) -> Tensor:
        if (reduction := self.nodes[self.me].options["reduction"]) >= len(_REDUCTIONS):
            raise CannotFollow("a collective has a reduction that the tape does not know")
        reduced: Tensor = _REDUCTIONS[reduction](torch.stack([p.reshape(-1) for p in parts]), 0)
        return reduced

    def own_share(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(len(self.sent), -1)[self.me]


def _all_reduce(call: Call) -> list[Tensor]:
    return [call.reduce(parts) for parts in zip(*call.sent, strict=True)]


def _broadcast(call: Call) -> list[Tensor]:
    return list(call.sent[0])


def _scatter(call: Call) -> list[Tensor]:
    return [call.sent[0][call.me]]


def _gather_list(call: Call) -> list[Tensor]:
    return [tensor for tensors in call.sent for tensor in tensors]


def _gather_tensor(call: Call) -> list[Tensor]:
    return [torch.cat([p.reshape(-1) for p in parts]) for parts in zip(*call.sent, strict=True)]


def _reduce_scatter_list(call: Call) -> list[Tensor]:
    return [call.reduce([tensors[call.me] for tensors in call.sent])]


def _reduce_scatter_tensor(call: Call) -> list[Tensor]:
    return [call.reduce(list(map(call.own_share, parts))) for parts in zip(*call.sent, strict=True)]


def _all_to_all_list(call: Call) -> list[Tensor]:
    return [tensors[call.me] for tensors in call.sent]


def _all_to_all_tensor(call: Call) -> list[Tensor]:
    parts = []
    for node, (tensor,) in zip(call.nodes, call.sent, strict=True):
        rows = node.options["input_split_sizes"]
        parts.append(tensor.split(rows)[call.me].reshape(-1) if rows else call.own_share(tensor))
    return [torch.cat(parts)]


class Roles(NamedTuple):
    reads: int | None
    writes: int | None
    """The positions of the operator's arguments that are sent and received."""
    compute: Callable[[Call], list[Tensor]]
    is_from_root: bool = False


COLLECTIVES = {
    "_allgather_base_": Roles(1, 0, _gather_tensor),
    "_reduce_scatter_base_": Roles(1, 0, _reduce_scatter_tensor),
    "allgather_": Roles(1, 0, _gather_list),
    "allgather_coalesced_": Roles(1, 0, _gather_list),
    "allgather_into_tensor_coalesced_": Roles(1, 0, _gather_tensor),
    "allreduce_": Roles(0, 0, _all_reduce),
    "allreduce_coalesced_": Roles(0, 0, _all_reduce),
    "alltoall_": Roles(1, 0, _all_to_all_list),
    "alltoall_base_": Roles(1, 0, _all_to_all_tensor),
    "broadcast_": Roles(0, 0, _broadcast, is_from_root=True),
    "gather_": Roles(1, 0, _gather_list),
    "recv_": Roles(None, 0, _broadcast, is_from_root=True),
    "reduce_": Roles(0, 0, _all_reduce),
    "reduce_scatter_": Roles(1, 0, _reduce_scatter_list),
    "reduce_scatter_tensor_coalesced_": Roles(1, 0, _reduce_scatter_tensor),
    "scatter_": Roles(1, 0, _scatter, is_from_root=True),
    "send": Roles(0, None, _broadcast),
}
"""By the name of the operator in `torch.ops.c10d`."""
SUMS = frozenset(name for name in COLLECTIVES if "reduce" in name)


def senders(node: Exchange) -> Sequence[int]:
    """The ranks whose inputs this node's outputs are made from."""
    if COLLECTIVES[node.name].is_from_root:
        return [node.members[node.options["root_rank"]]]
    return node.members


def spoken_name(node: Exchange) -> str:
    """As in `torch.distributed`: all_gather for `_allgather_base_`."""
    name = node.name.strip("_").replace("alltoall", "all_to_all")
    name = name.replace("allgather", "all_gather").replace("allreduce", "all_reduce")
    for suffix in ("_coalesced", "_base", "_tensor", "_into"):
        name = name.removesuffix(suffix)
    return name
