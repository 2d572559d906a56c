"""This is the entry point of `python bench/gpu`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts this folder on the path, but the package is imported from its parent.
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from gpu.command import main

    sys.exit(main())
