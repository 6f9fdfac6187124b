"""Settings of the interpreter, for a process that moves data."""

import gc
import signal
import sys

PR_SET_PDEATHSIG = 1


def tune() -> None:
    # The store's thread needs the GIL several times for each commit, and by default waits 5 ms for it each time.
    sys.setswitchinterval(0.0002)
    # Records hold no cycles, and a collection that walks the window stalls every job.
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    if getattr(sys, "frozen", False) and sys.platform == "linux":
        import ctypes

        # The single file runs as a child of its unpacker, and would outlive a kill -9 of that.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
