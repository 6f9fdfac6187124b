"""The `batchd` command."""

import signal
import sys


def main() -> None:
    if "serve" in sys.argv:
        # Until the daemon has its handlers, a reload would kill it. It reads the file after this line anyway.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from batchd.cli.main import batchd

    batchd(prog_name="batchd")


if __name__ == "__main__":
    main()
