import os
import pickle

import pytest
from torch.distributed import HashStore

from shardcheck.data.events import RankLog
from shardcheck.launch.mailbox import Mailbox


def test_messages_of_any_size_arrive_in_order():
    store, messages = HashStore(), [RankLog(output=os.urandom(9 << 20)), RankLog(events=[1])]
    sender = Mailbox(store, "box")
    for message in messages:
        sender.send(message)
    assert list(Mailbox(store, "box").receive(only_reader=True)) == messages
    assert store.num_keys() == 0


def test_a_message_may_hold_only_our_records():
    store = HashStore()
    Mailbox(store, "box").send(os.getcwd)
    with pytest.raises(pickle.UnpicklingError, match="not one of shardcheck's records"):
        list(Mailbox(store, "box").receive())
