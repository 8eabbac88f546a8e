"""Works out from the records what every derived table must hold, and compares."""

from durable_actors.model.info import Status
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables import keys
from durable_actors.runtime.visibility import describe
from tests.simulation import backlogs
from tests.simulation.violation import require

_AGREE = "indexes agree with records"


def check(oracle):
    tables, shadow, records = oracle.tables, oracle.shadow, oracle.records
    schedules = tables.schedules()

    def rows(prefix):
        return {
            (name, key)
            for name, table in shadow.tables.items()
            if name.startswith(prefix)
            for key in table
        }

    def agree(what, found, wanted):
        require(sorted(found) == sorted(wanted), _AGREE, what, found, wanted)

    def having(field):
        values = ((getattr(record, field), number) for number, record in records.items())
        return [pair for pair in values if pair[0] is not None]

    ids = [(key.decode(), int.from_bytes(value)) for key, value in shadow.scan(keys.IDS)]
    agree("ids", ids, having("id"))
    agree("busy", list(tables.busy(0)), [number for busy, number in having("busy") if busy])
    agree("alarms", list(tables.alarms(keys.ELAPSED)), having("due"))
    firings = [(each.due, each.number) for each in schedules if each.due is not None]
    agree("wall alarms", list(tables.alarms(keys.WALL)), having("due_wall") + firings)
    terms = {
        (keys.index_of(term), number.to_bytes(8))
        for number, record in records.items()
        for term in record.terms()
    }
    agree("terms", rows(keys.INDEX), terms)

    done = list(tables.done())
    require(tables.done_count() == len(done), _AGREE, "count", tables.done_count(), done)
    # A row that is set aside may outlive its instance, until the parent's run is gone.
    aside = {keys.ALARM_KEY.unpack(key) for _, key in rows(keys.SET_ASIDE)}
    agree("done", [*done, *(aside - set(done)) & set(having("done_at"))], having("done_at"))

    for name, contents in [*shadow.tables.items(), *shadow.logs.items()]:
        held = [name + key for key in contents] if len(name) == 1 else [name] * bool(contents)
        for key in held:
            owners = dict(having("backlog")) if key.startswith(keys.BACKLOG) else records
            require(keys.owner_of(key) in (None, *owners), "a purge leaves nothing", key)
    legacies = {name[1:] for name, _ in rows(keys.LEGACY)}
    named = {legacy.to_bytes(8) for legacy, _ in having("legacy")}
    if oracle.retention.expires_keys:  # which may have emptied some
        named &= legacies
    agree("inherited keys", legacies, named)
    oracle.retention.check_queue()
    for schedule in schedules if not tables.last_message() else ():
        for number in schedule.running:
            require(number in records and records[number].status.is_open, _AGREE, schedule)
    for number, record in records.items():
        _check_record(oracle, number, record)
        backlogs.check(oracle, number)
        if record.parent is not None and not tables.last_message():
            _check_child(oracle, number, record)


def check_empty(oracle):
    """For a store in which everything has been purged."""
    kept = keys.META, keys.COUNTS, keys.BLOCKS, keys.RECEIPTS
    contents = [*oracle.shadow.tables.items(), *oracle.shadow.logs.items()]
    left = {name: rows for name, rows in contents if rows and not name.startswith(kept)}
    left.pop(keys.DONE, None)  # its count, which `check` has compared
    require(not left, "the store drains", left)


def _check_child(oracle, number, record):
    """No message is on its way, so parent and child have heard all about each other."""
    link, runs = record.parent, oracle.histories.runs[number]
    parent = oracle.histories.runs[link.number][link.run - 1]
    command, _ = parent.open.get(link.call, (None, None))
    if parent.closed is None:
        require(command is None or record.status.is_open, "a parent hears of its child", record)
    elif command is not None and command.options.on_parent_close != "abandon":
        is_stopped = any(run.is_cancelled or run.has_ended for run in runs)
        require(is_stopped, "children stop with their parent", record)


def _check_record(oracle, number, record):
    tables, runs = oracle.tables, oracle.histories.runs[number]
    is_open = record.status.is_open
    require((record.run, is_open) == (len(runs), not runs[-1].closed), _AGREE, record)
    for run in range(1, record.run + 1):
        is_kept = next(tables.history(number, run), None) is not None
        require(is_kept == (run >= record.oldest_run), _AGREE, "runs", run, record)
    run_state = RunState.of(tables.history(number, record.run)) if is_open else None
    has_jobs = bool(describe.activities_of(tables, number, record, run_state))
    needs_code = is_open and (
        run_state.waits_to_retry
        or (bool(run_state.held or run_state.wanted) and not record.is_paused)
        or (record.status is Status.BLOCKED and not record.is_blocked_by_check)
    )
    # One that the check has blocked in its cleanup is busy from the next time that it is loaded.
    may_need_code = is_open and record.is_blocked_by_check and bool(run_state.stopping)
    require(
        record.busy in {has_jobs or needs_code, has_jobs or needs_code or may_need_code},
        _AGREE,
        record,
    )
    require((record.done_at is None) == (is_open or has_jobs), _AGREE, record)
