"""Judges the entries of the accounts' journals, in the order in which they are committed."""

from collections import Counter, defaultdict

from tests.simulation.actors.code import FLEETING
from tests.simulation.violation import require

ONCE = "a message takes effect once"
MONEY = "money is conserved"
ORDER = "a sender's messages keep their order"
EXCLUSION = "a locked actor takes only its holder's messages"
ALARMS = "an alarm rings when it is due, unless it is taken back"
#: Sums of times are not exact.
_ROUNDING = 1e-6


class Ledger:
    def __init__(self, witness, key_seconds):
        self._witness, self._key_seconds = witness, key_seconds
        #: By token, each entry and the uptime of its commit.
        self.entries, self._written = {}, {}
        #: By account: the tokens in its journal, and its balance.
        self.journals, self.balances = defaultdict(list), Counter()
        #: What accounts had when they were deleted.
        self.destroyed = 0
        #: The tokens that must come to take effect, and those that never may.
        self.owed, self.denied = {}, set()
        #: Those that have failed or were terminated, and those of them that were kept.
        self.failed, self.kept = set(), set()
        #: Those of clients' asks. If one of them fails, nobody keeps it.
        self.asked = set()
        #: By account and sender, the highest place so far.
        self._places = {}
        #: By account, the last entry in a lock, unless another sender's has come since.
        self._sections, self._closed = {}, set()
        #: By account, the token that its alarm will have. By that, when the alarm is due.
        self._alarms, self._due = {}, {}
        #: Alarms that are no longer their account's, but had been due by then.
        self._passed_on = set()

    def add(self, entry, key, now):
        token, account, journal = entry.token, entry.account, self.journals[entry.account]
        require(key == len(journal), "a method sees all rows before it", entry, key, journal)
        require(token not in self.denied, "nothing of a deadlocked call happens", entry)
        if token in self.entries:
            require(self._may_repeat(token, now), ONCE, entry)
        missing = [each for each in entry.after if each not in self.entries]
        require(not missing, "answers follow their commit", entry, missing)
        is_late = token in self._witness.loose or token in self.failed or token in self.entries
        self._check_order(entry, is_late)
        self._check_section(entry, is_late)
        self._check_alarms(entry, now, is_late)
        self.entries[token], self._written[token] = entry, now.uptime
        journal.append(token)
        self.balances[account] += entry.cents
        self.owed |= dict.fromkeys(entry.sent)

    def _may_repeat(self, token, now):
        """Once its key has expired, a repeat is another message, and so is all that it sends."""
        first = token.rstrip(">!")
        if self._key_seconds is None or first not in self._witness.keys:
            return False
        is_open_ended = token != first or token in self.failed  # its key is older than its entry
        return is_open_ended or now.uptime - self._written[token] >= self._key_seconds - _ROUNDING

    def _check_order(self, entry, is_late):
        highest = self._places.get(lane := (entry.account, entry.sender), 0)
        require(entry.place > highest or is_late or not entry.is_ordered, ORDER, entry, highest)
        self._places[lane] = max(entry.place, highest)

    def _check_section(self, entry, is_late):
        """Nobody comes between two messages that were sent within one lock."""
        account = entry.account
        if (last := self._sections.get(account)) and last.sender != entry.sender:
            self._closed.add((account, self._sections.pop(account).section))
        if entry.section and not is_late:
            require((account, entry.section) not in self._closed, EXCLUSION, entry)
            self._sections[account] = entry

    def _check_alarms(self, entry, now, is_late):
        token = entry.token
        if token.endswith("!") and not is_late:
            owner = self.entries[token[:-1]].account
            is_due = (
                self._alarms.get(owner) == token and now.elapsed >= self._due[token] - _ROUNDING
            )
            require(is_due or token in self._passed_on, ALARMS, entry, now)
        if token in self._witness.alarms:
            target, delay = self._witness.alarms[token]
            self._take_alarm_back(entry.account, now)
            if target is not None:
                ring = self._alarms[entry.account] = f"{token}!"
                self._due[ring], self.owed[ring] = now.elapsed + delay, None

    def _take_alarm_back(self, account, now):
        if (ring := self._alarms.pop(account, None)) is not None:
            self.owed.pop(ring, None)
            if self._witness.alarms[ring[:-1]][0] != account and now.elapsed >= self._due[ring]:
                self._passed_on.add(ring)

    def delete(self, account, now):
        is_wanted = account in self._witness.deleted or account in FLEETING
        require(is_wanted, "nothing is deleted unasked", account)
        self.destroyed += self.balances.pop(account, 0)
        self.journals[account] = []
        self._take_alarm_back(account, now)

    def end_commit(self, entries):
        tokens = {entry.token for entry in entries}
        for entry in entries:
            require(tokens.issuperset(entry.together), MONEY, "half of an atomic", entry)

    def deny(self, tokens):
        done = [token for token in tokens if token in self.entries]
        require(not done, "nothing of a deadlocked call happens", done)
        self.denied.update(tokens)

    def check_nothing_is_lost(self, still_kept):
        """For when all has finished. A failed message stays until somebody discards it."""
        for token in self.owed.keys() - self.entries.keys() - still_kept:
            has_failed = token in self.failed or token in self.asked & self._witness.raised
            require(has_failed, "an acknowledged message takes effect", token)
        for token, account in sorted(self.kept):
            is_there = token in self.entries or token in still_kept
            is_discarded = account in self._witness.discarded
            require(is_there or is_discarded, "a failed message is kept", token)
