"""Traces, metrics, health and logs. `otel` and `prometheus` each need the extra of that name."""
