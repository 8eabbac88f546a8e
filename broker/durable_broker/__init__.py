"""Work queues and request/reply over ZeroMQ. It stores nothing and reads no payload."""

from durable_broker.broker import Broker
from durable_broker.connection import Connection, Service
from durable_broker.consumer import Consumer, Handler
from durable_broker.errors import BrokerError, KeyProblem, NoAnswer, Rejected
from durable_broker.greetings import Offer
from durable_broker.keys import Key, Keyring
from durable_broker.link import Link
from durable_broker.peers import Peer
from durable_broker.queues import Route
from durable_broker.requester import Requester

__all__ = [
    "Broker",
    "BrokerError",
    "Connection",
    "Consumer",
    "Handler",
    "Key",
    "KeyProblem",
    "Keyring",
    "Link",
    "NoAnswer",
    "Offer",
    "Peer",
    "Rejected",
    "Requester",
    "Route",
    "Service",
]
