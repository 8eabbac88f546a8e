"""Takes one measurement and prints it as JSON: `python -m benchmarks.one MODULE FUNCTION [N]`.

MODULE is a module of this package, such as `engine` or `peers.dbos`. `footprint` counts whatever
this process imports, so nothing but the subject is imported until it has been measured.
"""

import importlib
import sys

if __name__ == "__main__":
    module, function, *size = sys.argv[1:]
    figures = getattr(importlib.import_module(f"benchmarks.{module}"), function)(*map(int, size))

    import json

    print(json.dumps(figures))
