"""Mistakes with `--temporal`, which are found before any server is asked."""

import contextlib

import pytest

from tests.command import Shell

AT = ("--temporal", "127.0.0.1:1")


@pytest.mark.parametrize(
    "words, complaint",
    [
        (("serve", "app", *AT, "--store", "state"), "--store does not go with --temporal"),
        (("worker", "app", *AT, "--build", "new"), "--build does not go with --temporal"),
        (("run", "app", "flow", "--task-queue", "q"), "--task-queue goes with --temporal"),
        (("serve", "app", "--temporal", "tcp://127.0.0.1:1"), "takes HOST:PORT"),
        (("serve", "app", *AT, "--api-key-file", "empty"), "empty is empty"),
    ],
)
def test_options_that_would_be_ignored_or_cannot_work_are_refused(tmp_path, words, complaint):
    with contextlib.closing(Shell(tmp_path)) as shell:
        shell.write("empty", "\n")
        assert complaint in shell(*words, code=2).stderr
