"""The `tensortier` command."""

import signal
import sys

from tensortier import _native


def main() -> int:
    """Run the command with the arguments in `sys.argv`, and return its exit status."""
    # Python's own handler would only set a flag, which nothing checks while the command runs.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
