"""The replay machine, which runs a workflow's code. Its hosts use only what is named here."""

from durable_actors.workflow.machine.closing import cut_short
from durable_actors.workflow.machine.machine import Bug, Drift, Machine, block_reason

__all__ = ["Bug", "Drift", "Machine", "block_reason", "cut_short"]
