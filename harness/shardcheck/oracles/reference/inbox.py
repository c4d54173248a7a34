"""The reference's end of the link. See [Note: The lock-step protocol]."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from shardcheck.data.topology import Region
from shardcheck.data.trace import Point
from shardcheck.launch.link import Link
from shardcheck.oracles.reference.draws import DrawsByName
from shardcheck.record.arrays import Array
from shardcheck.record.randomness import RandomState


@dataclass(frozen=True)
class Shards:
    """One rank's local weights or gradients at a comparison point, by FQN."""

    point: Point
    values: Mapping[str, Array | None]
    """None for a missing gradient."""
    regions: Mapping[str, Region] = field(default_factory=dict)
    buffers: Mapping[str, Array] = field(default_factory=dict)
    draws: DrawsByName = field(default_factory=dict)
    """The random draws that each first weight and buffer was made from."""
    random_state: RandomState | None = None
    reduced_in: torch.dtype = torch.float64
    """The coarsest dtype that was summed over ranks; a communication hook may compress."""


@dataclass(frozen=True)
class Event:
    """Something that happened between two points. The same event has one key in both runs."""

    key: Hashable
    content: object


class Inbox:
    def __init__(self, link: Link) -> None:
        self.link = link
        self._events: list[Event] = []
        self._shards: Shards | None = None
        self.is_out_of_step = False

    def take(self, key: Hashable) -> Any:
        """Waits for the leader's next event with this key. None if its next point comes first."""
        index = 0
        while index < len(self._events) or self._receive_event():
            if self._events[index].key == key:
                return self._events.pop(index).content
            index += 1
        return None

    def shards(self, point: Point) -> Shards | None:
        """The leader's shards for this point. If there are none, closes the link."""
        while self._receive_event():
            pass
        shards, self._shards, self._events = self._shards, None, []
        if shards and shards.point == point:
            return shards
        self.is_out_of_step |= shards is not None
        self.link.close()
        return None

    def _receive_event(self) -> bool:
        message = None if self._shards else self.link.receive()
        if isinstance(message, Event):
            self._events.append(message)
        elif isinstance(message, Shards):
            self._shards = message
        return isinstance(message, Event)
