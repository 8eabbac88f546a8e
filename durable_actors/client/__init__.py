"""Clients and handles. Each operation is written once, and has a sync and an async face."""
