"""A client and operator of accounts. It checks each answer when the engine gives it."""

from functools import partial

import msgspec
from msgspec.structs import replace

from durable_actors.model import actor_requests as asked
from durable_actors.model import requests, wire
from durable_actors.model.actor_requests import NOBODY
from durable_actors.model.info import Status
from durable_actors.model.labels import UNDO_TAG
from durable_actors.model.values import ANY
from durable_actors.runtime.tables.actors.inboxes import Inbox
from durable_actors.runtime.turn.room import NO_ROOM
from durable_actors.workflow.machine import method_call
from tests.simulation.actors import releases
from tests.simulation.actors.code import IDS, Entry, address_of, define
from tests.simulation.actors.oracle import entry_in
from tests.simulation.blobs import OUTAGE, SECRET
from tests.simulation.clients import Client
from tests.simulation.violation import require

WISHES = {
    "start": 5,
    "ask": 5,
    "tell": 5,
    "tell_many": 2,
    "atomic": 3,
    "repeat": 2,
    "read": 1,
    "look": 0.5,
    "redrive": 3,
    "discard": 0.4,
    "terminate": 0.7,
    "delete": 0.5,
    "resume": 0.5,
    "operate": 3,
}
_CODE = define(releases.FIRST_RELEASE, None)
_DURABLE = "answers follow their commit"
_REFUSALS = {"Blocked", "InstanceClosed", "NotFound", "Refused", "StoreFull"}
_LANES = 4


def _packed(call):
    call.used = True
    return method_call(call)


def _at(id):
    return _CODE[address_of(id)[0]].at(id)


def _tokens(request):
    return [entry.token for call in request.calls if (entry := entry_in(call.arguments))]


class ActorClient(Client):
    def __init__(self, world):
        super().__init__(world)
        #: A *lane* is one sender, which sends its next request once the last has been answered.
        self._lanes = {f"{self._token()}": None for _ in range(_LANES)}
        #: Requests with a key that have been acknowledged.
        self._keyed = []
        #: By the ticket of an `AwaitAnswer`, the request whose outcome it waits for.
        self._awaited = {}

    def on_answer_read(self, ticket, payload):
        super().on_answer_read(ticket, payload)
        request = self.asked[ticket - 1]
        answer = wire.decode_answer(request, payload) if isinstance(payload, bytes) else payload
        request = self._awaited.get(getattr(request, "ticket", None), request)
        if not isinstance(request, asked.Messaging):
            return
        if isinstance(answer, Exception | requests.Rejection):
            self.world.outside.loose.update(_tokens(request))  # a copy may still be on its way
            return
        if request.key is not None and request not in self._keyed:
            self._keyed.append(request)
        if answer is not None and answer.wait is not None:
            earlier = getattr(self.asked[ticket - 1], "key", None)
            actors = list(dict.fromkeys((call.actor, call.id) for call in request.calls))
            key, is_kept = earlier or answer.key, request.key is not None
            self._awaited[name := self.world.random.randbytes(8)] = request
            self.ask(asked.AwaitAnswer(answer.wait, name, actors, key, is_kept, request.is_atomic))

    def check_answer(self, request, answer):
        world, ledger = self.world, self.world.oracle.ledger
        if isinstance(answer, requests.Rejection):
            return self._check_refusal(request, answer)
        if isinstance(request, asked.ReadActor) and answer.failure is None:
            id = request.call.id
            known = {ledger.balances[id], *world.oracle.recent.get(id, ())}
            require(ANY.unpack(answer.value) in known, "a read sees committed state", answer, known)
        is_first = not isinstance(request, asked.AwaitAnswer)
        request = request if is_first else self._awaited[request.ticket]
        if not isinstance(request, asked.Messaging):
            return
        tokens = _tokens(request)
        if answer is None or answer.wait is not None:
            ledger.owed |= dict.fromkeys(tokens if is_first else ())
            if answer is not None:  # a failure is its caller's, who may not be there to hear of it
                ledger.asked.update(tokens)
        elif answer.failure is None and tokens:
            values = msgspec.msgpack.decode(answer.value) if request.is_atomic else [answer.value]
            require(list(map(ANY.unpack, values)) == tokens, "an answer is its call's own", answer)
            require(all(token in ledger.entries for token in tokens), _DURABLE, request, answer)

    def _check_refusal(self, request, answer):
        world = self.world
        require(answer.error in _REFUSALS, "refusals have a reason", request, answer)
        if isinstance(request, asked.AwaitAnswer) and answer.error == "NotFound":
            retention = world.settings.retention
            is_gone = world.outside.restores or (retention and retention.keys)
            require(is_gone or world.faults["suspend"], "an outcome is kept", request, answer)
        if answer.error == "Blocked":
            is_hindered = OUTAGE in answer.message or NO_ROOM in answer.message
            require(is_hindered or world.has_had_bad_code, "only buggy code blocks", answer)

    def wish(self, kind):
        random, witness = self.world.random, self.world.outside
        id = random.choice(IDS)
        address = address_of(id)
        match kind:
            case "ask" | "tell" | "tell_many" | "atomic":
                self._send(kind)
            case "repeat" if self._keyed:
                request = random.choice(self._keyed)
                witness.loose.update(_tokens(request))  # its key may have gone with a restore
                self.ask(replace(request))
            case "read":
                self.ask(asked.ReadActor(NOBODY, random.randbytes(8), _packed(_at(id).total())))
            case "look":
                what = random.choice(["inbox", "delayed", "failed"])
                looks = [asked.DescribeActor(*address), asked.ListMessages(*address, what)]
                self.ask(random.choice([*looks, asked.ListActors(address[0])]))
            case "redrive":
                self.ask(asked.RedriveMessages(*address_of(self._having("failed") or id)))
            case "discard":
                self._discard(id)
            case "terminate":
                self.ask(asked.TerminateMethod(*address_of(self._having("running") or id)))
            case "resume":
                self.ask(asked.ResumeActor(*address))
            case "delete" if random.random() < 0.5:
                witness.deleted.add(id)
                self.ask(asked.TellActors([_packed(_at(id).close())]))
            case "delete":
                self._delete(id)
            case "operate" if self.world.oracle.records:
                self._operate()
            case _:
                call = _CODE["teller"](self.world.programs.draw(), SECRET + self._token())
                call.used = True
                new = requests.NewInstance(self._token(), call.name, call.arguments)
                self.ask(requests.Start([new], "fail"))

    def _having(self, field):
        accounts = self.world.oracle.accounts.items()
        ids = [id for id, (record, _) in accounts if getattr(record, field)]
        return self.world.random.choice(ids) if ids else None

    def _send(self, kind):
        random, witness = self.world.random, self.world.outside
        free = [lane for lane, ticket in self._lanes.items() if ticket not in self.unanswered]
        if not free:
            return
        lane, key = random.choice(free), random.choice([None, self._token()])
        delay = random.choice([0.0, 0.0, 0.0, 0.3, 4.0]) * (kind == "tell")
        entry = partial(self._entry, lane, kind != "atomic" and not delay)
        if kind == "atomic":
            one, other = entry(), entry()
            legs = [
                one._replace(together=(other.token,)),
                other._replace(cents=-one.cents, together=(one.token,)),
            ]
            calls = [_packed(_at(leg.account).deposit(tuple(leg))) for leg in legs]
            request = asked.AskActor(calls, key, is_atomic=True)
        elif kind == "tell_many":
            request = asked.TellActors(
                [self._message(entry()) for _ in range(random.randint(2, 5))]
            )
        elif kind == "tell":
            request = asked.TellActors([self._message(entry())], key, delay=delay)
        else:
            request = asked.AskActor([self._message(entry())], key)
        witness.keys |= dict.fromkeys(_tokens(request) if request.key else (), key)
        self.ask(request)
        self._lanes[lane] = len(self.asked)

    def _entry(self, lane, is_ordered):
        world, random = self.world, self.world.random
        size = random.choice([0, 0, 12_000, 60_000, 200_000]) if world.settings.max_size else 0
        token, place = SECRET + self._token(), world.outside.next_place()
        cents = random.randint(1, 99)
        return Entry(token, random.choice(IDS), cents, lane, place, is_ordered, size=size)

    def _message(self, entry):
        random, account, data = self.world.random, _at(entry.account), tuple(entry)
        other, delay = random.choice(IDS), random.choice([0.3, 2, 8])
        match random.choice(["deposit", "forward", "remind", "async", "async"]):
            case "deposit":
                return _packed(account.deposit(data))
            case "forward":
                return _packed(account.forward(data, other, random.choice([None, None, delay])))
            case "remind":
                target = random.choice([None, other, entry.account, entry.account])
                return _packed(account.remind(data, target, delay))
        name, program = self.world.programs.body()
        return _packed(getattr(account, name)(data, program))

    def _operate(self):
        """On a workflow, or on the instance of a method."""
        random, oracle = self.world.random, self.world.oracle
        records = list(oracle.records.items())
        apt = [pair for pair in records if pair[1].status is not Status.COMPLETED]
        number, record = random.choice(apt or records)
        kinds = [requests.Cancel, requests.Terminate, requests.Pause, requests.Resume]
        if not record.status.is_open:
            kinds = [requests.Redrive, requests.Redrive, requests.Purge]
        self.ask(random.choice(kinds)(oracle.handle(number)))

    def _discard(self, id, number=None):
        self.world.outside.discarded.add(id)
        self.ask(asked.DiscardMessages(*address_of(id), number or 0, number, bool(number)))

    def _delete(self, id):
        self.world.outside.deleted.add(id)
        self.ask(asked.DeleteActor(*address_of(id)))

    def redrive_undos(self):
        """And all failed messages, now that nothing makes them fail."""
        oracle = self.world.oracle
        for number, record in oracle.records.items():
            if UNDO_TAG in record.tags and record.method is None:
                self.ask(requests.Redrive(oracle.handle(number)))
        for id in oracle.accounts:
            self.ask(asked.RedriveMessages(*address_of(id)))

    def unstick(self):
        """It ends nothing, unless the store is full. So a deadlock that was missed stays."""
        world, oracle = self.world, self.world.oracle
        for number, record in oracle.records.items():
            if record.is_paused or "step_limit" in record.reason:
                self.ask(requests.Resume(oracle.handle(number)))
        for id, (record, _) in oracle.accounts.items():
            if "step_limit" in record.reason:
                self.ask(asked.ResumeActor(*address_of(id)))
        if world.settings.max_size is not None:
            self._make_room()

    def _make_room(self):
        """As `StoreFull` advises: delete and purge, and terminate what stands in the way."""
        world, oracle = self.world, self.world.oracle
        records = [*oracle.records.values(), *(each.record for each in oracle.accounts.values())]
        is_full = world.engine.loop.is_backing_off or world.engine.loop.services.room.claims
        if is_full or any(NO_ROOM in record.reason for record in records):
            self.purge_all()
            for number, record in oracle.records.items():
                if record.status.is_open and world.random.random() < 0.3:
                    self.ask(requests.Terminate(oracle.handle(number), "the store is full"))
            for id, (record, _) in oracle.accounts.items():
                if record.running is not None and record.running not in oracle.records:
                    self.ask(asked.TerminateMethod(*address_of(id)))  # its changes do not fit

    def purge_all(self):
        oracle = self.world.oracle
        for id, (record, _) in oracle.accounts.items():
            self._delete(id)
            for number, _ in Inbox(oracle.tables, record).failed():
                self._discard(id, number)
        super().purge_all()

    def start_large(self):
        """A store that has drained has room for this again. Returns its token."""
        entry = self._entry("the last", True)._replace(size=150_000, account=IDS[0])
        self.ask(asked.AskActor([_packed(_at(entry.account).deposit(tuple(entry)))]))
        return entry.token
