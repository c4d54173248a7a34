"""Differentiates the joined tapes of one step, and gathers what the judge needs to know."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardcheck.data.gradients import Holder, Passage, Replayed, Term
from shardcheck.oracles.reference.tolerance import kernel_noise
from shardcheck.oracles.tape.exchange import spoken_name
from shardcheck.oracles.tape.fitting import (
    MARGIN,
    UNSEEN,
    Gradients,
    clip_factors,
    fit_gradients,
    whole_norms,
)
from shardcheck.oracles.tape.graph import (
    CannotFollow,
    Custom,
    Exchange,
    Held,
    Leaf,
    Node,
    Operator,
    Piece,
    StepTape,
    first_line,
)
from shardcheck.oracles.tape.replay import Graph, Reading, Replay
from shardcheck.oracles.tape.replicas import Replicas
from shardcheck.oracles.tape.structure import Structure
from shardcheck.oracles.tape.terms import Scalars
from shardcheck.record.oracle import coarsest

# A second backward, seeded with a number that is no power of two, differs only by its rounding.
_OTHER_SEED = 0.73


def replay_step(step: int, tapes: Sequence[StepTape]) -> Replayed:
    """Takes the first `Reading` under which the gradients are right, or else the closest."""
    _redistribute(tapes)
    losses = [loss for tape in tapes for loss in tape.losses]
    if not losses:
        raise CannotFollow("no scalar loss that it knows was given to backward")
    graph = Graph([tape.nodes for tape in tapes], [loss.value for loss in losses])
    tried: list[Replayed] = []
    problems = []
    for reading in _readings(graph):
        if reading.drops and not tried:
            break  # It only explains a difference that another reading has found.
        try:
            tried.append(_Differentiated(tapes, graph, reading).fitted(step))
        except CannotFollow as problem:
            problems.append(problem)
            continue
        if not any(_misfit(tried[-1])):
            break
    if not tried:
        raise problems[0]
    best = min(tried, key=_misfit)
    if problems and best.wrong:
        return replace(best, caveat=best.caveat or str(problems[0]))
    return best


def _misfit(replayed: Replayed) -> tuple[int, bool]:
    return len(replayed.wrong) + len(replayed.unjudged), replayed.factor is not None


def _readings(graph: Graph) -> list[Reading]:
    readings = [Reading()]
    if any(isinstance(node, Custom) and node.backward for node in graph.order):
        readings.append(Reading(custom_backwards=False))
    if any(view.is_dropped for view in graph.views()):
        readings += [reading._replace(drops=True) for reading in readings]
    return readings


def _redistribute(tapes: Sequence[StepTape]) -> None:
    """Gives each rank its weight's region of a gradient that has other placements."""
    results: list[tuple[Held, Any]] = []
    for tape in tapes:
        for name, held in tape.parameters.items():
            if held.parts and held.received is not None:
                whole: Any = held.received.new_zeros(held.shape)
                for other in (tapes[rank].parameters[name] for rank in held.parts[1]):
                    if other.parts and other.received is not None:
                        other.parts[0].of(whole)[...] += other.received
                results.append((held, held.region.of(whole)))
    for held, gradient in results:
        held.received = gradient


class _Differentiated:
    def __init__(self, tapes: Sequence[StepTape], graph: Graph, reading: Reading) -> None:
        self._tapes, self._graph, self._reading = tapes, graph, reading
        self._holders: dict[Node, Holder] = {}
        for rank, tape in enumerate(tapes):
            for name, held in tape.parameters.items():
                if held.leaf:
                    self._holders[held.leaf] = rank, name
        leaves = (node for node in graph.order if isinstance(node, Leaf))
        self._leaves: dict[Node, Tensor] = {leaf: _variable(leaf) for leaf in leaves}
        dtypes = {each.dtype for node in graph.order for each in node.outputs[:1]}
        self._dtype = coarsest(*dtypes, *(tape.reduced_in for tape in tapes))
        self._scalars = Scalars()
        # For each place that exchanges activations, each rank's last call there, and its outputs.
        self._exchanges: dict[object, dict[int, tuple[Exchange, list[Tensor]]]] = {}
        self._losses = Replay(graph, reading, self._leaves).run(self._note)
        self._seeds = [loss.seed for tape in tapes for loss in tape.losses]
        if not (reading.drops or all(loss.requires_grad for loss in self._losses)):
            # As in GradCache. The gradient that it gives is then a constant to the tape.
            raise CannotFollow("a loss that is given to backward depends on no parameter")
        self._require_same_losses()

    def _note(self, node: Node, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if isinstance(node, Operator):
            self._scalars.add(node, inputs, outputs[0])
        elif isinstance(node, Exchange) and not node.is_fsdp:
            by_rank = self._exchanges.setdefault((node.name, node.function, node.location), {})
            by_rank[self._graph.rank_of[node]] = node, outputs

    def _require_same_losses(self) -> None:
        seen = [loss.seen for tape in self._tapes for loss in tape.losses]
        allowed = MARGIN * kernel_noise(self._dtype) * max(map(abs, seen))
        for ours, theirs in zip(self._losses, seen, strict=True):
            if not math.isfinite(theirs):
                raise CannotFollow("the loss is not finite")
            if not abs(ours.item() - theirs) <= allowed:
                raise CannotFollow(f"its replay has a loss of {ours.item():.6g}, not {theirs:.6g}")

    def _backward(self, inputs: Sequence[Tensor], seed: float = 1) -> list[Tensor | None]:
        """The gradients of the mean over ranks of their losses."""
        pairs = zip(self._losses, self._seeds, strict=True)
        roots = [loss.sum() * (own * seed) for loss, own in pairs if loss.requires_grad]
        divisor = seed * sum(bool(tape.losses) for tape in self._tapes)
        return [None if each is None else each / divisor for each in _gradients(roots, inputs)]

    def _by_holder(self, gradients: Sequence[Tensor | None]) -> Gradients:
        pairs = zip(self._leaves, gradients, strict=False)
        # A leaf without a holder is a weight as it was before an earlier step.
        return {
            self._holders[leaf]: gradient
            for leaf, gradient in pairs
            if gradient is not None and leaf in self._holders
        }

    def _caveats(self, structure: Structure, unjudged: Mapping[str, str]) -> Iterator[str]:
        yield from (tape.caveat for tape in self._tapes if tape.caveat)
        if UNSEEN in unjudged.values():
            yield "the tape has missed a part of the model"
        used = structure.used_as_shards()
        for leaf, (rank, name) in self._holders.items():
            held = self._tapes[rank].parameters[name]
            if leaf in used and held.is_fsdp_shard:
                yield f"the loss is computed from each rank's own shard of {name}"

    def fitted(self, step: int) -> Replayed:
        tapes, leaves = self._tapes, list(self._leaves.values())
        scalars = self._scalars.terms_of(self._losses)
        gradients = self._backward([*leaves, *(scalar.value for scalar in scalars)])
        true = self._by_holder(gradients)
        terms = []
        for scalar, weight in zip(scalars, gradients[len(leaves) :], strict=True):
            if weight is not None and scalar.tokens and weight.item():
                each = weight.item() / (scalar.tokens if scalar.is_mean else 1)
                rank = self._graph.rank_of[scalar.node]
                terms.append(
                    Term(scalar.node.callers, scalar.node.name[0], rank, scalar.tokens, each)
                )
        structure = Structure(tapes, self._graph)
        replicas = Replicas(tapes, structure)
        fits, unjudged = fit_gradients(replicas, true, None, self._dtype)
        replayed = Replayed(
            step=step,
            fits=fits,
            unjudged=unjudged,
            caveat=next(self._caveats(structure, unjudged), None),
            terms=tuple(terms),
            micro_batches=max(len(tape.losses) for tape in tapes),
            models=tuple(structure.models),
            only_sums=structure.exchanges == {"allreduce_"},
            averaged_experts=tuple(dict.fromkeys(replicas.averaged_experts())),
            replicas=tuple(tuple(members) for members in replicas.sets if len(members) > 1),
            unsynchronised=tuple(replicas.unsynchronised()),
            lookalikes=tuple(replicas.lookalikes),
            clips=tuple(map(clip_factors, tapes)),
            norms=whole_norms(replicas),
            noise=kernel_noise(self._dtype),
            is_rewritten=any(h.is_rewritten for t in tapes for h in t.parameters.values()),
        )
        # Measuring the rounding costs a backward, and only widens the tolerances.
        if replayed.wrong or replayed.rescaled or replayed.factor:
            again = self._by_holder(self._backward(leaves, _OTHER_SEED))
            replayed = replace(replayed, fits=fit_gradients(replicas, true, again, self._dtype)[0])
        if replayed.wrong or self._reading.drops:
            return replace(replayed, passages=tuple(self._passages()))
        return replayed

    def _passages(self) -> Iterator[Passage]:
        views = (view for view in self._graph.views() if view.is_dropped and self._reading.drops)
        dropped = {
            piece.node for view in views for piece in view.pieces if isinstance(piece, Piece)
        }
        for by_rank in self._exchanges.values():
            node = next(iter(by_rank.values()))[0]
            outputs = [each for _, outputs in by_rank.values() for each in outputs]
            # Any gradient will do that does not cancel by chance.
            roots = [(each * torch.rand_like(each)).sum() for each in outputs if each.requires_grad]
            gradients = self._by_holder(_gradients(roots, list(self._leaves.values())))
            names = frozenset(name for (_, name), gradient in gradients.items() if gradient.any())
            is_dropped = any(each in dropped for each, _ in by_rank.values())
            yield Passage(spoken_name(node), node.function, node.location, names, is_dropped)


def _gradients(roots: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor | None]:
    if not (roots and inputs):
        return [None] * len(inputs)
    try:
        found = torch.autograd.grad(roots, inputs, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        raise CannotFollow(f"its replay cannot be differentiated ({first_line(error)})") from None
    return [None if each is None else _widened(each.to_dense()) for each in found]


def _variable(leaf: Leaf) -> Tensor:
    (value,) = leaf.inputs
    assert isinstance(value, Tensor)
    return value.detach().requires_grad_()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
