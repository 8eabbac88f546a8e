"""Patch markers, which let code change under running instances.

A run takes the new path if it reaches the patch live, and leaves a marker to say so. If it
reaches the patch in replay and finds no marker, it passed that way under the old code. Either
answer then holds for the rest of the run.
"""

from __future__ import annotations

from durable_actors.model.events import PatchMarked
from durable_actors.workflow.run import BaseRun


def decide(run: BaseRun, name: str, line: str, deprecated: bool = False) -> bool:
    if name not in run.patches:
        run.patches[name] = run.past is None or name in run.past.markers
        if run.past is None:
            run.outputs.append(PatchMarked(name, line, deprecated))
    return run.patches[name]
