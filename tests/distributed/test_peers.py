"""The exchange between ranks, on a real store over loopback."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from hyperhooks.events.ranks import MOST_OFFERS
from hyperhooks.runtime import peers as module
from hyperhooks.runtime.peers import StorePeers


@pytest.fixture
def store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@pytest.fixture
def ranks(store, monkeypatch):
    # Long enough for any machine, so that a wait which should not happen fails the test.
    monkeypatch.setattr(module, "PATIENCE", 30)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    made = []

    def make(count, world_size=None):
        made.extend(StorePeers(rank, world_size or count, lambda: store) for rank in range(count))
        assert all(peers.claim(f"joined {peers.rank}") for peers in made)
        return made

    yield make
    for peers in made:
        peers.close()


def until_done(reply):
    while not reply.done:
        time.sleep(0.002)
    return reply.message


def test_messages_go_round_the_ring_and_leave_no_keys(ranks, store):
    ring = ranks(3)
    keys = store.num_keys()
    for topic in range(20):
        replies = [p.swap(str(topic), [topic, p.rank], (p.rank + 1) % 3, (p.rank - 1) % 3) for p in ring]
        assert list(map(until_done, replies)) == [[topic, 2], [topic, 0], [topic, 1]]
    assert store.num_keys() == keys


def test_what_an_unwatched_rank_never_reads_is_bounded_and_not_waited_for(ranks, store):
    (alone,) = ranks(1, world_size=2)
    keys, replies = store.num_keys(), []
    for topic in range(200):
        replies.append(alone.swap(str(topic), topic, 1, 1))
        alone.claim("only to let the thread catch up")
    alone.finish(replies)
    assert all(reply.done and reply.message is None for reply in replies)
    assert store.num_keys() - keys < 70


def test_one_rank_wins_a_claim(ranks):
    assert [peers.claim("a finding") for peers in ranks(3)] == [True, False, False]


def test_a_pool_gives_every_rank_the_same_few_best_offers(ranks):
    job = ranks(MOST_OFFERS + 4)

    def take_part(peers):
        return peers.pool("nan", None if peers.rank == 0 else peers.rank, 9 if peers.rank == 1 else 2)

    with ThreadPoolExecutor(len(job)) as threads:
        first, *others = threads.map(take_part, job)
    assert all(other == first for other in others)
    assert (len(first[0]), first[1]) == (MOST_OFFERS, len(job))
    assert not {0, 1} & set(first[0])


def test_a_store_that_never_answers_is_waited_for_once(store, monkeypatch):
    monkeypatch.setattr(module, "PATIENCE", 0.05)
    released = threading.Event()
    peers = StorePeers(0, 2, lambda: released.wait() and store)
    reply = peers.swap("weights", 1, 1, 1)
    assert peers.claim("a finding")
    monkeypatch.setattr(module, "PATIENCE", 1e6)
    assert peers.pool("nan", "mine", 0) == (["mine"], 1)
    peers.finish([reply])
    peers.close()
    assert peers.closed
    released.set()
    peers._thread.join()


def test_a_store_whose_host_has_died_ends_the_exchange():
    host = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    client = dist.TCPStore("127.0.0.1", host.port)
    peers = StorePeers(1, 2, lambda: client)
    reply = peers.swap("weights", 1, 0, 0)
    del host
    assert until_done(reply) is None
    assert peers.swap("more", 1, 0, 0).done
    peers.close()
