import pytest
import zmq

from durable_broker import Broker, protocol
from durable_broker.dispatcher import Dispatcher
from durable_broker.protocol import BYE, CANCEL, DONE, NOTE, OFFER, RETURN, TASK
from tests.waiting import until


def dispatcher_with(**credits):
    dispatcher = Dispatcher()
    for peer, credit in credits.items():
        dispatcher.handle(peer.encode(), [(OFFER, {"a": "lane", "b": "lane"}, {"lane": credit})])
    return dispatcher


def put(dispatcher, name, count):
    for n in range(count):
        dispatcher.put(f"{name}{n}".encode(), name, b"")


def sent(dispatcher, peer, kind=TASK):
    dispatcher.assign()
    items, dispatcher.peers[peer].outbox = dispatcher.peers[peer].outbox, []
    return [item[1] for item in items if item[0] == kind]


def test_tasks_go_out_in_order_as_credit_allows():
    dispatcher = dispatcher_with(w=2)
    put(dispatcher, "a", 4)
    assert sent(dispatcher, b"w") == [b"a0", b"a1"]
    dispatcher.handle(b"w", [(DONE, b"a1", b"result")])
    assert sent(dispatcher, b"w") == [b"a2"]


def test_consumers_share_the_work():
    dispatcher = dispatcher_with(v=10, w=10)
    put(dispatcher, "a", 10)
    assert len(sent(dispatcher, b"v")) == len(sent(dispatcher, b"w")) == 5


def test_names_in_one_lane_take_turns():
    dispatcher = dispatcher_with(w=4)
    put(dispatcher, "a", 100)
    put(dispatcher, "b", 100)
    assert sent(dispatcher, b"w") == [b"a0", b"b0", b"a1", b"b1"]


def test_a_task_goes_only_to_a_consumer_that_offers_its_name():
    dispatcher = dispatcher_with(w=4)
    put(dispatcher, "c", 1)
    assert sent(dispatcher, b"w") == []
    assert (dispatcher.state(b"c0"), dispatcher.is_offered("c")) == ("queued", False)


@pytest.mark.parametrize(
    ("item", "report"),
    [
        ((DONE, b"a0", b"x"), ("done", b"a0", b"x")),
        ((DONE, b"a0", None), ("lost", b"a0", b"")),
        ((RETURN, b"a0"), ("returned", b"a0", b"")),
        ((BYE,), ("lost", b"a0", b"")),
    ],
)
def test_only_the_holder_ends_a_task_and_only_once(item, report):
    dispatcher = dispatcher_with(w=1)
    put(dispatcher, "a", 1)
    dispatcher.assign()
    dispatcher.handle(b"other", [(NOTE, b"a0", b"n"), item])
    assert dispatcher.reports == []
    dispatcher.handle(b"w", [item, item, (NOTE, b"a0", b"n")])
    assert dispatcher.reports == [report]


def test_a_removed_task_is_told_to_stop_and_its_result_only_frees_the_credit():
    dispatcher = dispatcher_with(w=1)
    put(dispatcher, "a", 2)
    sent(dispatcher, b"w")
    dispatcher.remove(b"a0")
    assert sent(dispatcher, b"w", CANCEL) == [b"a0"]
    dispatcher.handle(b"w", [(DONE, b"a0", b"late")])
    assert (dispatcher.reports, sent(dispatcher, b"w")) == ([], [b"a1"])


def test_a_queued_task_that_is_cancelled_is_returned_and_never_sent():
    dispatcher = dispatcher_with(w=1)
    put(dispatcher, "a", 1)
    dispatcher.cancel(b"a0")
    assert (dispatcher.reports, sent(dispatcher, b"w")) == ([("returned", b"a0", b"")], [])


def test_removed_tasks_that_nobody_offers_are_not_kept():
    dispatcher = Dispatcher()
    put(dispatcher, "a", 100)
    for n in range(1, 100):
        dispatcher.remove(f"a{n}".encode())
    assert len(dispatcher._lines["a"]) == 1


def test_a_watched_task_is_reported_one_flush_before_it_is_sent():
    with zmq.Context() as context, context.socket(zmq.DEALER) as consumer:
        broker = Broker(context, "inproc://test")
        try:
            consumer.connect("inproc://test")
            consumer.send(protocol.encode([(OFFER, {"a": "lane"}, {"lane": 1})]))
            until(lambda: broker.receive() or broker.is_offered("a"))
            broker.put(b"1", "a", b"payload", watched=True)
            broker.flush()
            assert not consumer.poll(0)
            assert broker.receive() == [("taken", b"1", b"")]
            broker.flush()
            assert protocol.decode(consumer.recv()) == ((TASK, b"1", "a", b"payload"),)
        finally:
            broker.close()
