"""Runs the command line in a process of its own, as a user does."""

import json
import subprocess
import sys
import textwrap

# -P keeps the current folder off sys.path, as it is for the installed script.
COMMAND = [sys.executable, "-P", "-m", "durable_actors"]


class Shell:
    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))

    def start(self, *words, **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        process = subprocess.Popen([*COMMAND, *words], cwd=self.folder, text=True, **streams)
        self.processes.append(process)
        return process

    def __call__(self, *words, code=0):
        return self.finish(self.start(*words), code)

    def finish(self, process, code):
        stdout, stderr = process.communicate()
        assert process.returncode == code, stderr
        return subprocess.CompletedProcess(process.args, code, stdout, stderr)

    def json(self, *words, code=0):
        return json.loads(self(*words, "--json", code=code).stdout, parse_constant=not_json)

    def serve(self, *words):
        """Start `serve`. Returns its process and the last word of its ready line."""
        process = self.start("serve", *words)
        return process, read_until(process.stderr, "Ready").split()[-1]

    def close(self):
        for process in self.processes:
            with process:
                process.kill()


def not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def read_until(stream, text):
    for line in stream:
        if text in line:
            return line
    raise AssertionError(f"the stream ended without {text!r}")
