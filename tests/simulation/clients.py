"""A client and operator: a real `Requester`, asking for things at random."""

import math
from collections import Counter

from durable_actors.client import arguments, payloads
from durable_actors.model import requests, wire
from durable_actors.model.events import ReceiveStarted
from durable_actors.model.info import Status
from durable_actors.model.labels import UNDO_TAG
from durable_actors.model.payloads import encoding
from durable_actors.model.payloads.codec import name_of
from durable_actors.model.timetable import Timetable
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.turn.room import NO_ROOM
from durable_actors.workflow.names import Query, Update
from durable_broker import Requester
from tests.simulation import answers, programs
from tests.simulation.blobs import SECRET
from tests.simulation.network import Party
from tests.simulation.violation import require
from tests.simulation.workflows import CODE, REPEATABLE, padding

WISHES = {
    "start": 5,
    "tree": 0.25,
    "fill": 0.4,
    "replace": 2,
    "send": 6,
    "send_many": 3,
    "update": 4,
    "query": 2,
    "wait": 2,
    "read": 1,
    "cancel": 1,
    "terminate": 0.5,
    "pause": 1,
    "resume": 1.5,
    "redrive": 2,
    "retry_now": 1,
    "purge": 1,
    "schedule": 0.7,
}


class Client(Party):
    def __init__(self, world):
        super().__init__(world, Requester(lambda: None, "the engine", None))
        #: Every request, by its ticket less one.
        self.asked = []
        #: The blobs of each that is unanswered, by its ticket.
        self.unanswered = {}
        self._heard = Counter()
        #: Requests with a key, which it may make again.
        self._keyed_sends, self._keyed_starts = [], []
        #: Every handle that it has had.
        self._handles = []
        self._is_stirred = False
        #: It has been told that the store is full, since it last made room.
        self._was_refused = False

    def next_due(self):
        return min(super().next_due(), 0 if self._is_stirred else math.inf)

    def poll(self):
        self._is_stirred = False
        super().poll()

    def ask(self, request):
        world = self.world
        world.events["request"] += 1
        self.asked.append(request)
        ticket = len(self.asked)
        self._is_stirred = True
        world.note("ask", ticket, request)
        world.outside.on_request(request)
        is_harmless = request.traits.is_read or getattr(request, "is_kept", False)
        receipt = None if is_harmless else world.random.randbytes(wire.RECEIPT_BYTES)
        if (codec := world.blobs.peers_codec) and payloads.needs_offloading(codec, request):
            with world.blobs.spared():
                request = encoding.offloaded(codec, request)
        self.unanswered[ticket] = encoding.references(request) if codec else ()
        self.session.ask(
            wire.encode_request(request, receipt, name_of(codec)),
            lambda answer: self.on_answer_read(ticket, answer),
            math.inf if is_harmless else requests.REPEATABLE_FOR,
        )

    def on_answer_read(self, ticket, payload):
        del self.unanswered[ticket]

    def on_request_heard(self, ticket):
        self._heard[ticket] += 1
        self.world.faults["repeated request"] += self._heard[ticket] > 1

    def on_answer_sent(self, ticket, payload):
        request = self.asked[ticket - 1]
        answer = self.world.blobs.plain(wire.decode_answer(request, payload))
        self.world.note("answer", ticket, answer)
        if getattr(answer, "error", None) == "StoreFull" and "max_size" in answer.message:
            self.world.events["refusal by a full store"] += 1
            self._was_refused = True
        if answer == requests.FOREIGN_BLOB:
            was_replaced = self.world.faults["restore"] or self.world.faults["wipe"]
            require(was_replaced, "refusals have a reason", request)
            return
        self.check_answer(request, answer)

    def check_answer(self, request, answer):
        answers.check(self.world.oracle, self.world.release, request, answer)

    def wish(self, kind):
        """Ask for something, mostly of an instance that it could apply to."""
        random, oracle = self.world.random, self.world.oracle
        records = oracle.records
        if kind == "fill":
            return self._fill()
        makers = {"schedule": self._schedule, "replace": self._replace, "tree": self._tree}
        if kind in ("start", *makers) or not records:
            return self.ask(makers.get(kind, self._start)())
        stale = [ref for ref in self._handles if ref.number in records and not oracle.is_own(ref)]
        if stale and random.random() < 0.3:
            self.world.faults["handle from before a restore"] += 1
            ref = random.choice(stale)
        else:
            apt = [number for number, record in records.items() if _is_apt(kind, record)]
            if random.random() < 0.5:  # or a tree's many children would get nearly all
                apt = [number for number in apt if records[number].parent is None] or apt
            number = random.choice(apt if apt and random.random() < 0.9 else list(records))
            self._handles.append(ref := oracle.handle(number))
        self.ask(self._about(kind, ref, random.randbytes(8)))

    def unstick(self):
        """Do what only an operator can for things to end."""
        oracle = self.world.oracle
        if self.world.settings.max_size is not None:
            self._make_room()
        for schedule in oracle.tables.schedules():
            self.ask(requests.DeleteSchedule(schedule.id))
        for number, record in oracle.records.items():
            ref = oracle.handle(number)
            if record.is_paused:
                self.ask(requests.Resume(ref))
            elif record.status.is_open:
                run_state = RunState.of(oracle.tables.history(number, record.run))
                for command, _ in run_state.open.values():
                    if isinstance(command, ReceiveStarted) and command.timeout is None:
                        self.ask(requests.Send(ref, self._signal(command.name)))
                        unread = oracle.histories.runs[number][-1].mailbox.unread
                        if len(unread) >= self.world.settings.max_unread_signals:
                            self.ask(requests.Terminate(ref, "its mailbox is full"))

    def _make_room(self):
        """As `StoreFull` advises: purge what is closed, and if nothing is, terminate something."""
        oracle, was_refused, self._was_refused = self.world.oracle, self._was_refused, False
        blocked = [number for number, each in oracle.records.items() if NO_ROOM in each.reason]
        if not (blocked or was_refused or self.world.engine.loop.is_backing_off):
            return
        done = [number for number, each in oracle.records.items() if each.done_at is not None]
        running = [number for number, each in oracle.records.items() if each.status.is_open]
        for number in done:
            self.ask(requests.Purge(oracle.handle(number)))
        if running and not done:
            number = self.world.random.choice(blocked or running)
            self.ask(requests.Terminate(oracle.handle(number), "the store is full"))

    def start_large(self):
        """A store that has drained has room for this again."""
        call = self._pack([["carry", padding(0, 200_000)], ["bulk", "result", 150_000]])
        self.ask(requests.Start([requests.NewInstance("last", *call)], "fail"))

    def purge_all(self):
        """One at a time, or in bulk."""
        oracle = self.world.oracle
        if self.world.random.random() < 0.5:
            return self.ask(requests.PurgeMatching(requests.ListInstances(list(Status))))
        for number, record in oracle.records.items():
            if record.done_at is not None:
                self.ask(requests.Purge(oracle.handle(number)))

    def redrive_undos(self):
        for number, record in self.world.oracle.records.items():
            if UNDO_TAG in record.tags:
                self.ask(requests.Redrive(self.world.oracle.handle(number)))

    def _token(self):
        return f"t{self.world.random.getrandbits(48):x}"

    def _padding(self):
        random = self.world.random
        if self.world.settings.max_size is None or random.random() < 0.6:
            return ""
        return padding(random.random(), random.choice(programs.SIZES) // 2)

    def _signal(self, name=None, key=None):
        world = self.world
        token = SECRET + self._token() + self._padding()
        if key is not None and world.oracle.retention.expires_keys:
            token = REPEATABLE + token
        elif key is None and world.strikes("unfit signal"):
            token = world.random.getrandbits(48)
        return arguments.pack_signal(name or world.random.choice(programs.SIGNALS), token)

    def _call(self, program, name=None):
        random = self.world.random
        if self.world.settings.max_size is not None:
            program = [["carry", self._padding()], *programs.with_bulk(random, program)]
        return self._pack(program, name or random.choice(programs.WORKFLOWS))

    def _pack(self, program, name="plain"):
        definition = CODE[name]
        call = definition(program, SECRET + self._token())
        call.used = True
        return call.name, call.arguments

    def _start(self):
        random = self.world.random
        if random.random() < 0.4:
            ids, if_exists = [self._token() for _ in range(random.choice([1, 1, 2]))], "fail"
        else:
            ids = [random.choice(programs.IDS)]
            if_exists = random.choice(["same", "attach", "replace", "replace"])
        request = requests.Start(
            [requests.NewInstance(id, *self._call(programs.draw(random))) for id in ids]
        )
        request.if_exists, request.delay = if_exists, random.choice([0.0, 0.0, 0.0, 2.0])
        if len(ids) == 1 and random.random() < 0.3:
            request.signal = self._signal()
        return request

    def _fill(self):
        """Start instances that each write far more than they were admitted with."""
        random = self.world.random
        if self.world.settings.max_size is None:
            return self.ask(self._start())
        bulk = ["bulk", random.choice(programs.BULKS), random.choice([12_000, 60_000])]
        program = [["sleep", 1], *[bulk] * 6, ["receive", "rare", None]]
        news = [requests.NewInstance(self._token(), *self._pack(program)) for _ in range(5)]
        return self.ask(requests.Start(news, "fail"))

    def _tree(self):
        call = self._call(programs.tree(self.world.random))
        return requests.Start([requests.NewInstance(self._token(), *call)], "fail")

    def _replace(self):
        """Signal-with-start as it is mostly used: the same id and workflow, again and again."""
        random = self.world.random
        if self._keyed_starts and random.random() < 0.3:
            return random.choice(self._keyed_starts)
        known = [each for each in self.world.oracle.records.values() if each.id in programs.IDS]
        old = random.choice(known) if known else None
        call = self._call(programs.draw(random, random.choice([0, 1])), old and old.workflow)
        new = requests.NewInstance(old.id if old else programs.IDS[0], *call)
        key = random.choice([None, self._token()])
        request = requests.Start([new], "replace", signal=self._signal(key=key), signal_key=key)
        self._keyed_starts += [request] if request.signal_key else []
        return request

    def _schedule(self):
        random = self.world.random
        choice, now = random.choice, self.world.clock.true_wall()
        if self.world.oracle.tables.schedules() and random.random() < 0.8:
            return choice(
                [
                    requests.PauseSchedule("s", choice([True, False])),
                    requests.TriggerSchedule("s", None),
                    requests.BackfillSchedule("s", now - 60, now, None),
                    requests.DeleteSchedule("s"),
                ]
            )
        timetable = choice([Timetable(None, 20.0, "UTC"), Timetable("* * * * *", None, "UTC")])
        overlap = choice(["skip", "queue", "allow", "cancel"])
        catch_up = choice(["latest", "all", "none"])
        call = self._call(programs.draw(random, 0))
        return requests.CreateSchedule("s", *call, timetable, overlap, catch_up, True)

    def _about(self, kind, ref, ticket):
        random = self.world.random
        choice = random.choice
        match kind:
            case "send" | "send_many" if self._keyed_sends and random.random() < 0.2:
                return choice(self._keyed_sends)
            case "send" | "send_many":
                key = choice([None, self._token()])
                request = requests.Send(ref, signal := self._signal(key=key), key)
                if kind == "send_many":
                    values = [self._signal(key=key).value for _ in range(random.randint(1, 5))]
                    request = requests.SendMany(ref, signal.name, values, key)
                self._keyed_sends += [request] if request.key else []
                return request
            case "update":
                key = self._token()
                arguments = Update.of("update").pack((key, random.random() < 0.9))
                is_kept = choice([True, False])
                return requests.AskUpdate(ref, ticket, "update", arguments, key, is_kept)
            case "query":
                return requests.AskQuery(ref, ticket, "seen", Query.of("seen").pack(()))
            case "wait":
                stream = requests.ReadStream(ref, ticket, "out", choice([0, 1]))
                return choice([requests.AwaitOutcome(ref, ticket), stream])
            case "read":
                reads = [requests.Describe, requests.ReadHistory, requests.ListRuns]
                others = [requests.ListInstances(), requests.ReadResults([ref])]
                return choice([*(read(ref) for read in reads), *others])
            case "retry_now":
                return choice([requests.RetryNow(ref), requests.RetryAll()])
            case "purge" if random.random() < 0.3:
                return requests.PurgeMatching(requests.ListInstances([choice(list(Status))]))
        return getattr(requests, kind.title())(ref)


def _is_apt(kind, record):
    match kind:
        case "redrive":
            return record.status is Status.FAILED or UNDO_TAG in record.tags
        case "resume":
            return record.is_paused
        case "purge":
            return not record.status.is_open
    return record.status.is_open
