"""Ranks that other workers of a torchrun job fork.

Each worker forks only its own rank of each run. Rank 0's watchdog watches them all: the other
workers pass on what their forks say, do as they are told, and get the logs at the end, so that
every worker judges the same traces and comes to the same next step.
"""

import contextlib
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import torch.distributed as dist

from shardcheck.data.events import Ending, RankLog
from shardcheck.errors import BadInput
from shardcheck.launch.cluster import PAUSE, SILENCE, Cluster
from shardcheck.launch.forks import Event, Forks
from shardcheck.launch.rank import BEAT

_LOST = Ending("lost")
_PRINTED_AT_ONCE = 4096


@dataclass(frozen=True)
class Order:
    """From rank 0 to all other workers. `wait` only shows that rank 0 is alive."""

    kind: Literal["wait", "stacks", "stop", "finish"]
    runs: tuple[int, ...] = ()
    logs: list[list[RankLog]] | None = None
    """With `finish`; None if rank 0 gave up."""


@dataclass(frozen=True)
class Relayed:
    """What another worker passes on to rank 0."""

    events: list[Event]
    is_reply: bool = False


class RemoteForks(Forks):
    """Rank 0's own forks, and the other workers' as if they were."""

    def __init__(self, cluster: Cluster, runs: int) -> None:
        super().__init__()
        self._cluster, self._runs = cluster, range(runs)
        self._orders = cluster.mailbox(0)
        self._workers = {rank: cluster.mailbox(rank) for rank in range(1, len(cluster.members))}
        self._heard: list[Event] = []

    def poll(self, timeout: float) -> Iterator[Event]:
        yield from super().poll(min(timeout, PAUSE))
        if self._orders.idle_for > BEAT:
            self._tell(Order("wait"))
        self._hear()
        if self._cluster.is_orphaned:
            self._heard += [(run, 0, _LOST) for run in self._runs]
        yield from self._take_heard()

    def stacks(self, run: int) -> dict[int, Ending]:
        replies = self._ask(Order("stacks", (run,)))
        remote = {rank: event for _, rank, event in replies if isinstance(event, Ending)}
        return super().stacks(run) | remote

    def stop(self, runs: Collection[int]) -> list[Event]:
        # A rank that is lost shows first as errors on the others, so hear from all of them.
        replies = self._ask(Order("stop", tuple(runs)))
        return [*self._take_heard(), *replies, *super().stop(runs)]

    def finish(self, logs: list[list[RankLog]] | None) -> None:
        super().finish(logs)
        self._tell(Order("finish", logs=logs))

    def _ask(self, order: Order) -> list[Event]:
        self._tell(order)
        replies: dict[int, list[Event]] = {}
        while self._workers.keys() - replies.keys():
            time.sleep(PAUSE)
            self._tell(Order("wait"))
            replies |= self._hear()
        return [event for events in replies.values() for event in events]

    def _tell(self, order: Order) -> None:
        with contextlib.suppress(dist.DistError):
            self._orders.send(order)

    def _hear(self) -> dict[int, list[Event]]:
        """Keeps the workers' events for later, and returns their replies."""
        replies = {}
        for rank, mailbox in list(self._workers.items()):
            try:
                for relayed in mailbox.receive(only_reader=True):
                    if relayed.is_reply:
                        replies[rank] = relayed.events
                    else:
                        self._heard += relayed.events
                is_lost = mailbox.idle_for > SILENCE
            except dist.DistError:
                is_lost = True
            if is_lost:
                del self._workers[rank]
                self._heard += [(run, rank, _LOST) for run in self._runs]
        return replies

    def _take_heard(self) -> list[Event]:
        heard, self._heard = self._heard, []
        return heard


def serve_rank_zero(forks: Forks, cluster: Cluster, runs: int) -> list[list[RankLog]]:
    """What each other worker does in place of watching."""
    rank = cluster.worker.rank
    orders, outbox = cluster.mailbox(0), cluster.mailbox(rank)
    with contextlib.suppress(dist.DistError):
        while True:
            events = [(run, at, _clipped(event)) for run, at, event in forks.poll(PAUSE)]
            if cluster.is_orphaned:
                events += [(run, rank, _LOST) for run in range(runs)]
            if events or outbox.idle_for > BEAT:
                outbox.send(Relayed(events))
            for order in orders.receive():
                if order.kind == "finish":
                    if order.logs is None:
                        raise BadInput("Rank 0 ended the check.", "see its message.")
                    return list(order.logs)
                if order.kind != "wait":
                    outbox.send(Relayed(_obey(order, forks), is_reply=True))
            if orders.idle_for > SILENCE:
                cluster.store.set("rank-0-lost", "")
                break
    endings = [_LOST, *[Ending("stopped")] * (len(cluster.members) - 1)]
    return [[RankLog(ending=ending) for ending in endings] for _ in range(runs)]


def _obey(order: Order, forks: Forks) -> list[Event]:
    if order.kind == "stop":
        return forks.stop(order.runs)
    return [(run, *stack) for run in order.runs for stack in forks.stacks(run).items()]


def _clipped(event: object) -> object:
    return event[-_PRINTED_AT_ONCE:] if isinstance(event, bytes) else event
