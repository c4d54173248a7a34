"""What the shape of the joined graph says of the ranks, and of each parameter's place in it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from shardcheck.oracles.tape.exchange import SUMS
from shardcheck.oracles.tape.graph import Copy, Exchange, Leaf, Node, Operator, StepTape, View
from shardcheck.oracles.tape.replay import Graph

Item = TypeVar("Item", bound=Hashable)

_ADDS = ("_to_copy", "add", "add_", "clone")
_MOVES = ("_to_copy", "cat", "clone", "constant_pad_nd", "split_with_sizes_copy")


class Partition(Generic[Item]):
    """Disjoint sets, each in the order of `items`."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._sets = {item: [item] for item in items}
        self._places = {item: place for place, item in enumerate(self._sets)}

    def __getitem__(self, item: Item) -> list[Item]:
        return self._sets[item]

    def __iter__(self) -> Iterator[list[Item]]:
        return (members for item, members in self._sets.items() if members[0] == item)

    def join(self, items: Iterable[Item]) -> None:
        members = {member for item in items for member in self._sets[item]}
        self._sets.update(dict.fromkeys(members, sorted(members, key=self._places.__getitem__)))


class Structure:
    def __init__(self, tapes: Sequence[StepTape], graph: Graph) -> None:
        self._graph = graph
        self.models = Partition(range(len(tapes)))
        """The ranks that work on one copy of the model, going by the activations they exchange."""
        self.stages = Partition(range(len(tapes)))
        self.dispatch_groups = Partition(range(len(tapes)))
        """The ranks that an all-to-all connects."""
        self.exchanges: set[str] = set()
        """The names of the collectives that activations pass through."""
        for node in graph.order:
            if isinstance(node, Exchange) and not node.is_fsdp:
                self._connect(tapes, node)
        self.experts = self._experts()
        self.added_to_sums = self._added_to_sums()

    def _connect(self, tapes: Sequence[StepTape], node: Exchange) -> None:
        graph = self._graph
        ranks = [graph.rank_of[each] for each in (node, *graph.partners(node))]
        is_activation = any(isinstance(value, View) for value in graph.inputs(node))
        is_statistic = all(geometry.span <= 1 for geometry in node.outputs)
        if node.name == "recv_" or (is_activation and not is_statistic):
            self.exchanges.add(node.name)
            self.models.join(ranks)
            if node.name != "recv_" or all(tapes[rank].losses for rank in ranks):
                self.stages.join(ranks)
            if _is_all_to_all(node):
                self.dispatch_groups.join(ranks)

    def _experts(self) -> set[Node]:
        """The leaves that work on other ranks' tokens, which an all-to-all then sends back.

        So every path to the loss has an odd number of all-to-alls. Elsewhere they come in pairs.
        """
        is_odd: dict[Node, set[bool]] = defaultdict(set)
        for node in reversed(self._graph.order):
            paths = is_odd.setdefault(node, {False})
            for source in self._graph.sources(node):
                is_odd[source].update(each != _is_all_to_all(node) for each in paths)
        return {
            node for node, paths in is_odd.items() if isinstance(node, Leaf) and paths == {True}
        }

    def _added_to_sums(self) -> set[Node]:
        """The leaves that are added to a sum over the ranks, as a row-parallel bias is."""
        # For the output of additions and casts: the leaves and the sums that make it up.
        parts: dict[Node, set[Node]] = {}
        found: set[Node] = set()
        for node in self._graph.order:
            if isinstance(node, Leaf) or (isinstance(node, Exchange) and node.name in SUMS):
                parts[node] = {node}
            elif isinstance(node, Copy) or (isinstance(node, Operator) and node.name[0] in _ADDS):
                parts[node] = set().union(*(parts.get(s, ()) for s in self._graph.sources(node)))
                if any(isinstance(part, Exchange) for part in parts[node]):
                    found.update(part for part in parts[node] if isinstance(part, Leaf))
        return found

    def used_as_shards(self) -> set[Node]:
        """The leaves that an operator computes with directly, and not only after a gather."""
        operators = (node for node in self._graph.order if isinstance(node, Operator))
        computing = (node for node in operators if node.name[0] not in _MOVES)
        return {source for node in computing for source in self._graph.sources(node)}


def _is_all_to_all(node: Node) -> bool:
    return isinstance(node, Exchange) and node.name.startswith("alltoall")
