"""The dashboard: an ASGI app over an engine or client. It needs the `ui` extra."""

from durable_actors.ui.app import Dashboard

__all__ = ["Dashboard"]
