"""Codecs for large and private values. Each imports its library only when it is made."""

from durable_actors.codecs.combined import Combined
from durable_actors.codecs.encryption import Encrypt
from durable_actors.codecs.offloading import Offload

__all__ = ["Combined", "Encrypt", "Offload"]
