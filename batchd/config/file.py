"""Finds and reads the file. Light enough for commands that only need to reach the daemon."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from batchd.errors import UsageError

USUAL_PLACES = (Path("batchd.toml"), Path("/etc/batchd/batchd.toml"))
LARGEST = 10_000_000


def find(given: str | None) -> Path:
    if named := given or os.environ.get("BATCHD_CONFIG"):
        return Path(named).absolute()
    for path in USUAL_PLACES:
        if os.path.exists(path):
            return path.absolute()
    raise UsageError(
        "No batchd.toml here or in /etc/batchd. Name one with -c or BATCHD_CONFIG, or write one with `batchd init`."
    )


def read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > LARGEST:
            raise UsageError(f"{path}: is over 10 MB. Is this the right file?")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}. Check the path and its permissions.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: is not valid TOML: {error}. {_hint(str(error))}") from None


def _hint(error: str) -> str:
    if re.search("Invalid value|Expected newline|Invalid initial", error):
        return 'Text, durations and templates need straight quotes and plain spaces, as in timeout = "30s".'
    if "Unescaped" in error or "Invalid hex" in error:
        return "Put text with backslashes in 'single quotes'."
    return "Mend that line."


def state_dir(path: Path, document: dict[str, Any]) -> Path:
    daemon = document.get("daemon")
    if isinstance(daemon, dict) and isinstance(given := daemon.get("state_dir"), str) and given:
        return path.parent / os.path.expanduser(given)
    return Path("/var/lib/batchd") if path.is_relative_to("/etc") else path.parent / ".batchd"
