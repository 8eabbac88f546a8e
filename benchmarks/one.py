"""Takes one measurement and prints it as JSON: `python -m benchmarks.one SUBJECT WORKLOAD [N]`."""

import importlib
import json
import sys

if __name__ == "__main__":
    subject, workload, *size = sys.argv[1:]
    measure = getattr(importlib.import_module(f"benchmarks.{subject}"), workload)
    print(json.dumps(measure(*map(int, size))))
