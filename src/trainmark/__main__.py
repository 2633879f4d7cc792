"""The `trainmark` command."""

import signal
import sys


def main() -> None:
    try:
        from trainmark.cli import main as commands  # here, so that Ctrl-C during the imports is quiet too

        commands.main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
