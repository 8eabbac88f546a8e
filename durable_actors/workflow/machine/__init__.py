"""The replay machine, which runs a workflow's code.

Everything outside this package uses only the names below, and none of their underscored parts.
"""

from durable_actors.workflow.machine.actor_calls import check_atomic, method_call
from durable_actors.workflow.machine.asyncio_trap import as_running_loop
from durable_actors.workflow.machine.closing import cut_short
from durable_actors.workflow.machine.combinators import discard
from durable_actors.workflow.machine.context import Context, run_of
from durable_actors.workflow.machine.delivery import repacked, validated
from durable_actors.workflow.machine.direct import MethodTold, Transaction, Unfit
from durable_actors.workflow.machine.machine import SHARED, Bug, Drift, Machine, block_reason
from durable_actors.workflow.machine.tasks import Task
from durable_actors.workflow.machine.undos import Undo

__all__ = [
    "SHARED",
    "Bug",
    "Context",
    "Drift",
    "Machine",
    "MethodTold",
    "Task",
    "Transaction",
    "Undo",
    "Unfit",
    "as_running_loop",
    "block_reason",
    "check_atomic",
    "cut_short",
    "discard",
    "method_call",
    "repacked",
    "run_of",
    "validated",
]
