"""Logs: readable on a terminal, JSON otherwise, on stderr, and without secrets."""

import logging
import os
import sys
import traceback
from typing import Any

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from batchd.errors import BatchdError
from batchd.redaction import redact_all

log: FilteringBoundLogger = structlog.get_logger()

SYSLOG_LEVELS = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}


def configure(form: str | None, level: str, *, quiet_on_terminal: bool = False) -> None:
    """`quiet_on_terminal` is for commands whose progress bar and summary say what the log would."""
    terminal = sys.stderr.isatty()
    hushed = quiet_on_terminal and terminal and level != "debug"
    render: Processor = structlog.processors.JSONRenderer()
    if form == "text" or (form is None and terminal):
        render = structlog.dev.ConsoleRenderer(colors=terminal, sort_keys=False)
    journal = _is_journal()

    def finish(logger: Any, method: str, event: EventDict) -> str:
        if hushed and (event["level"] == "info" or event["event"] == "run ended"):
            raise structlog.DropEvent
        line = str(render(logger, method, redact_all(event)))
        return f"<{SYSLOG_LEVELS[event['level']]}>{line}" if journal else line

    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            finish,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
    )
    logging.basicConfig(handlers=[_Libraries()], level=logging.WARNING, force=True)


def frames(error: BaseException) -> list[str]:
    """Where an exception came from, without its message, which may quote a record."""
    return [f"{at.filename}:{at.lineno} in {at.name}" for at in traceback.extract_tb(error.__traceback__)]


class _Libraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        details = {"error": type(error).__name__, "trace": frames(error)} if error else {}
        log.warning(record.getMessage().partition("\n")[0], logger=record.name, **details)


def _is_journal() -> bool:
    """Children of a service inherit JOURNAL_STREAM, so it counts only if it names our own stderr."""
    if stream := os.environ.get("JOURNAL_STREAM"):
        stderr = os.fstat(2)
        return stream == f"{stderr.st_dev}:{stderr.st_ino}"
    return False


def internal(error: Exception) -> BatchdError:
    """Any exception as an error that can be shown. One that is a fault of ours is logged with its trace."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, BatchdError):
        return error
    log.error("internal error", error=type(error).__name__, trace=frames(error))
    return BatchdError(f"batchd has a fault ({type(error).__name__}); its log has the trace. Nothing is lost.\n{error}")
