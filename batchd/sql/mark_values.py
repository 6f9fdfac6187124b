"""The values of one mark, sorted by when they can be known."""

from datetime import tzinfo
from typing import Any

from batchd.codec import text
from batchd.config.templates import Template
from batchd.errors import Rejected, UsageError, nearest, one_line
from batchd.model import Record, Scope
from batchd.redaction import redact_all
from batchd.sql import values
from batchd.sql.driver import Table

FROM_REPLY = {"response", "status", "headers", "item", "error"}


class MarkValues:
    def __init__(self, template: Template, table: Table, zone: tzinfo | None, *, rejected: bool) -> None:
        """A rejection's values are all captured with the outcome, since `retry` must know what was written."""
        entries = template.entries()
        self.columns = {name: table.column(entry.place, name) for name, entry in entries.items()}
        self._converters = {name: values.converter(column, zone) for name, column in self.columns.items()}
        self._fitted = {name for name, entry in entries.items() if entry.variables and rejected}
        captured = {name for name, entry in entries.items() if rejected or entry.variables & FROM_REPLY}
        own = {name for name, entry in entries.items() if "record" in entry.variables} - captured
        self.captured = template.only(captured) if captured else None
        self.own = template.only(own) if own else None
        self.shared = template.only(entries.keys() - captured - own)
        self.uses_now = "now" in template.variables
        for name, entry in entries.items():
            if not entry.variables:
                self._check_constant(name, entry)

    def _check_constant(self, name: str, entry: Template) -> None:
        try:
            self._converters[name](value := entry.render({}))
        except Rejected as error:
            choices = self.columns[name].choices
            raise UsageError(
                f"{entry.place}: {one_line(error)}. {nearest(str(value), choices) if choices else ''}".strip()
            ) from None

    def capture(self, scope: Scope) -> Record:
        rendered: Record = self.captured.render(scope) if self.captured else {}
        return rendered | {name: redact_all(rendered[name]) for name in self._fitted & rendered.keys()}

    def converted(self, rendered: Record) -> Record:
        return {name: self._convert(name, value) for name, value in rendered.items() if name in self.columns}

    def _convert(self, name: str, value: Any) -> Any:
        column = self.columns[name]
        if name in self._fitted and value is not None and column.kind == "text" and not column.choices:
            value = values.fitted(text(value), column)
        return self._converters[name](value)
