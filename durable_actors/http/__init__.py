"""Activities over HTTP, for hosts that cannot keep a worker running."""

from durable_actors.http.calling import HttpRefused, HttpUnavailable, over_http
from durable_actors.http.serving import ActivityApp

__all__ = ["ActivityApp", "HttpRefused", "HttpUnavailable", "over_http"]
