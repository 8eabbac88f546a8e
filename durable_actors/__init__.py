"""Durable execution for Python, with no server."""

from durable_actors.client.actors import ActorHandle, AsyncActorHandle
from durable_actors.client.handles import AsyncHandle, Handle
from durable_actors.client.remote import AsyncClient, Client
from durable_actors.hosts.engine import AsyncEngine, Engine
from durable_actors.model.actors.info import ActorCounts, ActorInfo, ActorStatus, MessageInfo
from durable_actors.model.errors import (
    AlreadyExists,
    BadValue,
    Blocked,
    Cancelled,
    CodecFailed,
    Deadlock,
    DurableError,
    InstanceClosed,
    NonRetryable,
    NotFound,
    Refused,
    RetryLater,
    StoreDamaged,
    StoreFull,
    StoreLocked,
    StreamTrimmed,
    TaskCancelled,
    TimedOut,
    Unreachable,
    WorkflowCancelled,
    WorkflowTerminated,
)
from durable_actors.model.failures.failure import (
    ActivityFailed,
    ActorFailed,
    ChildFailed,
    Failure,
    QueryFailed,
    Relayed,
    UpdateFailed,
    UpdateRejected,
    WorkflowFailed,
)
from durable_actors.model.info import (
    CacheInfo,
    EngineStatus,
    Firing,
    HistoryEvent,
    Info,
    QueueInfo,
    RunInfo,
    ScheduleInfo,
    Status,
    Wait,
    WorkerInfo,
)
from durable_actors.model.interceptors import (
    ActivityAttempt,
    ClientCall,
    HandledMessage,
    Interceptor,
    WorkflowRun,
)
from durable_actors.model.options import Retry
from durable_actors.model.payloads.codec import Codec
from durable_actors.model.settings import Retention
from durable_actors.remotes import Remotes, remote
from durable_actors.worker.attempt import ActivityContext, current_activity
from durable_actors.worker.remote import AsyncWorker, Worker
from durable_actors.worker.runner import WorkerStatus
from durable_actors.worker.single import activities_in, run_attempt
from durable_actors.workflow.actors.classes import Actor
from durable_actors.workflow.actors.methods import Method, method
from durable_actors.workflow.actors.tables import Table
from durable_actors.workflow.calls import Call
from durable_actors.workflow.decorators import Activity, Flow, Workflow, activity, workflow
from durable_actors.workflow.machine import Context, Task, Undo
from durable_actors.workflow.names import Query, Signal, Update

__all__ = [
    "Activity",
    "ActivityAttempt",
    "ActivityContext",
    "ActivityFailed",
    "Actor",
    "ActorCounts",
    "ActorFailed",
    "ActorHandle",
    "ActorInfo",
    "ActorStatus",
    "AlreadyExists",
    "AsyncActorHandle",
    "AsyncClient",
    "AsyncEngine",
    "AsyncHandle",
    "AsyncWorker",
    "BadValue",
    "Blocked",
    "CacheInfo",
    "Call",
    "Cancelled",
    "ChildFailed",
    "Client",
    "ClientCall",
    "Codec",
    "CodecFailed",
    "Context",
    "Deadlock",
    "DurableError",
    "Engine",
    "EngineStatus",
    "Failure",
    "Firing",
    "Flow",
    "Handle",
    "HandledMessage",
    "HistoryEvent",
    "Info",
    "InstanceClosed",
    "Interceptor",
    "MessageInfo",
    "Method",
    "NonRetryable",
    "NotFound",
    "Query",
    "QueryFailed",
    "QueueInfo",
    "Refused",
    "Relayed",
    "Remotes",
    "Retention",
    "Retry",
    "RetryLater",
    "RunInfo",
    "ScheduleInfo",
    "Signal",
    "Status",
    "StoreDamaged",
    "StoreFull",
    "StoreLocked",
    "StreamTrimmed",
    "Table",
    "Task",
    "TaskCancelled",
    "TimedOut",
    "Undo",
    "Unreachable",
    "Update",
    "UpdateFailed",
    "UpdateRejected",
    "Wait",
    "Worker",
    "WorkerInfo",
    "WorkerStatus",
    "Workflow",
    "WorkflowCancelled",
    "WorkflowFailed",
    "WorkflowRun",
    "WorkflowTerminated",
    "activities_in",
    "activity",
    "current_activity",
    "method",
    "remote",
    "run_attempt",
    "workflow",
]
