"""`python -m oscilloscope` is the `oscilloscope` command."""

import sys

from oscilloscope.cli import main

if __name__ == "__main__":
    sys.exit(main())
