"""Clients and handles. `faces.py` explains how one operation becomes a sync and an async method."""
