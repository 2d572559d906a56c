"""This module makes `python -m balancedp` run the command."""

import sys

from balancedp.cli import main

if __name__ == "__main__":
    sys.exit(main())
