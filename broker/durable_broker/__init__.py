"""Work queues over ZeroMQ, for competing consumers. It stores nothing and reads no payload."""

from durable_broker.broker import Broker
from durable_broker.consumer import Consumer, Handler

__all__ = ["Broker", "Consumer", "Handler"]
