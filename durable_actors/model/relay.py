"""What the engine knows of the relay, the child that stands for a remote call in `remotes.py`."""

WORKFLOW = "remote.call"
#: A redrive gives the relay this signal, and then a failure of its last call.
REDRIVEN = "redriven"
