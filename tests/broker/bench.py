"""A dispatcher and consumers joined by lists, on a clock that the test moves."""

from durable_broker import Consumer, Offer, protocol
from durable_broker.greetings import Hello


def wire(items):
    """The items as the other side reads them."""
    decoder = protocol.Decoder(None)
    return decoder.read(protocol.frame(items))


class Hands:
    """A handler that keeps what it is told."""

    def __init__(self):
        self.running, self.started, self.cancelled, self.revoked = {}, [], [], []
        self.welcomes, self.is_draining = [], False

    def on_welcome(self, about):
        self.welcomes.append(about)

    def on_task(self, task_id, name, payload):
        assert task_id not in self.running
        self.running[task_id] = name, payload
        self.started.append(task_id)

    def on_cancel(self, task_id):
        self.cancelled.append(task_id)

    def on_revoke(self, task_id):
        self.running.pop(task_id, None)
        self.revoked.append(task_id)

    def on_drain(self):
        self.is_draining = True

    def on_idle(self):
        return None


class Wired(Hands):
    """A consumer whose items stay in `up` and `down` until the test moves them."""

    def __init__(self, id, credits=1, key="", names="ab", **offer):
        super().__init__()
        self.key, self.peer, self.up, self.down = key, None, [], []
        self.consumer = Consumer(self, lambda: None, id)
        offer = {"lanes": dict.fromkeys(names, "lane"), **offer}
        credits = credits if isinstance(credits, dict) else {"lane": credits}
        self.consumer.offer(Offer(credits=credits, **offer))

    def connect(self, dispatcher):
        self.cut()
        self.dispatcher = dispatcher
        [(_, hello)] = wire([(protocol.HELLO, self.consumer.hello())])
        self.peer, revoked = dispatcher.join(Hello.read(hello), self.key)
        welcome = {"epoch": dispatcher.epoch, "revoked": revoked, "about": {}}
        self.down = [(protocol.WELCOME, welcome)]
        return self

    def cut(self):
        if self.peer is not None:
            self.dispatcher.disconnect(self.peer)
            self.consumer.on_break()
        self.peer, self.up, self.down = None, [], []

    def finish(self, task_id, payload=b"result"):
        del self.running[task_id]
        self.consumer.finish(task_id, payload)

    def post(self):
        if self.peer is not None:
            self.down += self.peer.outbox
            self.peer.outbox = []

    def hear(self, count=None):
        items = self.down[:count]
        del self.down[:count]
        for item in wire(items):
            if item[0] == protocol.WELCOME:
                self.consumer.on_welcome(item[1])
            else:
                self.consumer.on_items([item])

    def speak(self, count=None):
        self.up += self.consumer.take_outbox()
        items = self.up[:count]
        del self.up[:count]
        if items:
            self.dispatcher.handle(self.peer, wire(items))
