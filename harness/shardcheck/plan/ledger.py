"""Every allocation and release of a dry run. A block's part is often known only later."""

import bisect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from shardcheck.data.memory import PARTS, Moment, Part, Phase
from shardcheck.plan.fake.storage import Block
from shardcheck.record.autograd import in_backward, next_node_number, running_node_number

_TIMELINE_STRETCHES = 240
_PART_BY_PHASE: dict[Phase, Part] = {
    "load": "parameters",
    "wrap": "parameters",
    "forward": "activations",
    "backward": "activations",
    "optimizer": "other",
}


class Place(NamedTuple):
    step: int
    phase: Phase
    module: str | None = None


@dataclass
class Ledger:
    entries: list[tuple[Block, int, Place]] = field(default_factory=list)
    births: dict[Block, int] = field(default_factory=dict)
    """The index of each block's first entry."""
    parts: dict[Block, Part] = field(default_factory=dict)
    on_host: set[Block] = field(default_factory=set)

    def enter(self, block: Block, change: int, place: Place) -> None:
        self.births.setdefault(block, len(self.entries))
        self.entries.append((block, change, place))

    def born(self, phase: Phase) -> list[Block]:
        return [block for block in self.births if self._born_in(block) == phase]

    def _born_in(self, block: Block) -> Phase:
        return self.entries[self.births[block]][2].phase

    def assign(self, blocks: Iterable[Block], part: Part) -> None:
        """Also assigns the pieces that the backward pass packed or cast into these blocks."""
        for block in blocks:
            if block not in self.parts:
                pieces = (each for each in block.sources if self._born_in(each) == "backward")
                self.parts[block] = part
                self.assign(pieces, part)

    def timeline(self) -> list[Moment]:
        """The highest moment of each short stretch; no stretch spans two phases."""
        held = dict.fromkeys(PARTS, 0)
        total = 0
        highest: dict[object, tuple[int, Moment]] = {}
        for index, (block, change, place) in enumerate(self.entries):
            if part := self._part_on_device(block):
                held[part] += change
                total += change
            stretch = (index * _TIMELINE_STRETCHES // len(self.entries), place.step, place.phase)
            if stretch not in highest or total > highest[stretch][0]:
                highest[stretch] = total, Moment(*place, dict(held))
        return [moment for _, moment in highest.values()]

    def _part_on_device(self, block: Block) -> Part | None:
        if block in self.on_host:
            return None
        if part := self.parts.get(block):
            return part
        if block.foreign:
            return None
        return "gathered" if block.resized else _PART_BY_PHASE[self._born_in(block)]


class Position:
    def __init__(self) -> None:
        self.step = 0
        self.phase: Phase = "load"
        """Never "backward", which autograd is asked about."""
        self._paths: Mapping[nn.Module, str] = {}
        self._called: list[str | None] = [None]
        # The module that made each stretch of autograd nodes, for the backward pass.
        self._first_nodes = [0]
        self._makers: list[str | None] = [None]

    def follow(self, paths: Mapping[nn.Module, str]) -> None:
        self._paths = paths
        register_module_forward_pre_hook(self._enter)
        register_module_forward_hook(self._leave, always_call=True)

    @property
    def depth(self) -> int:
        """The number of forward calls in progress."""
        return len(self._called) - 1

    def place(self) -> Place:
        if not in_backward():
            return Place(self.step, self.phase, self._called[-1])
        node = running_node_number()
        if self.depth or node is None or node > next_node_number():
            return Place(self.step, "backward", self._called[-1])
        return Place(
            self.step, "backward", self._makers[bisect.bisect(self._first_nodes, node) - 1]
        )

    def _enter(self, module: nn.Module, _inputs: object) -> None:
        self._called.append(self._paths.get(module, self._called[-1]))
        self._begin_stretch()

    def _leave(self, *_: object) -> None:
        self._called.pop()
        self._begin_stretch()

    def _begin_stretch(self) -> None:
        self._first_nodes.append(next_node_number())
        self._makers.append(self._called[-1])
