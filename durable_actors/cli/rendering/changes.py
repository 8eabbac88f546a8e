"""How a command tells of a change, which an engine may have made or only the store may hold."""

from __future__ import annotations

from durable_actors.cli.rendering.output import Output
from durable_actors.client.instances import Instances
from durable_actors.hosts.offline import Offline


def announce(output: Output, source: Instances, news: str, **document: object) -> None:
    is_deferred = isinstance(source, Offline)
    if is_deferred:
        news += " No engine is running, so this is stored and takes effect at the next open."
    output.report(news, **document, deferred=is_deferred)
