"""What all commands share: -c, --json, and errors without tracebacks."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import click

from batchd.config import file
from batchd.errors import BatchdError
from batchd.redaction import redact

F = TypeVar("F", bound=Callable[..., Any])
COUNT = click.IntRange(1, 2**53)


def _remember(context: click.Context, option: click.Parameter, value: Any) -> None:
    if value:
        context.meta[f"batchd.{option.name}"] = value


def common(function: F) -> F:
    """These go before the command or after it."""
    config = click.option(
        "-c",
        "--config",
        type=click.Path(),
        metavar="FILE",
        expose_value=False,
        callback=_remember,
        help="The file. Default: $BATCHD_CONFIG, ./batchd.toml, /etc/batchd/batchd.toml.",
    )
    json = click.option("--json", is_flag=True, expose_value=False, callback=_remember, help="Print one JSON value.")
    return config(json(function))


def given_config() -> str | None:
    return click.get_current_context().meta.get("batchd.config")


def config_path() -> Path:
    return file.find(given_config())


def wants_json() -> bool:
    return bool(click.get_current_context().meta.get("batchd.json"))


def complete_job(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    with suppress(BatchdError):
        return [
            name
            for name in file.read(file.find(context.meta.get("batchd.config"))).get("jobs", {})
            if name.startswith(start)
        ]
    return []


job_argument = click.argument("job", shell_complete=complete_job)
key_option = click.option("--key", "keys", multiple=True, metavar="KEY", help="Only this record. May be repeated.")


class Batchd(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BatchdError as error:
            from batchd.cli.output import say, show_json

            say(message := redact(str(error)), err=True)
            if ctx.meta.get("batchd.json") and not ctx.meta.get("batchd.printing"):
                show_json({"ok": False, "error": message})
            ctx.exit(error.exit_code)


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  batchd {line}" for line in lines)
