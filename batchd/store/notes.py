"""Small facts about a job or an API: pauses, scheduled times, `since`, tokens, and requests that count to a quota."""

from typing import Any

from batchd.store.database import Section, threaded
from batchd.store.packing import pack, unpack


def write_notes(section: Section, owner: str, notes: dict[str, Any]) -> None:
    for name, value in notes.items():
        section.execute("REPLACE INTO notes VALUES (?, ?, ?)", (owner, name, pack(value)))


class Notes(Section):
    """An owner is a place in the file, such as `jobs.contacts`."""

    @threaded
    def of(self, owner: str) -> dict[str, Any]:
        rows = self.execute("SELECT name, value FROM notes WHERE owner = ?", (owner,))
        return {name: unpack(value) for name, value in rows}

    @threaded
    def write(self, owner: str, notes: dict[str, Any], *, flushed: bool = False) -> None:
        with self.transaction(flushed=flushed):
            write_notes(self, owner, notes)

    @threaded
    def usage(self, api: str, since: float) -> list[tuple[float, int]]:
        """Requests by time, oldest first. Those before `since` are forgotten."""
        self.execute("DELETE FROM usage WHERE api = ? AND at < ?", (api, since))
        return self.execute("SELECT at, requests FROM usage WHERE api = ? ORDER BY at", (api,)).fetchall()

    @threaded
    def use(self, api: str, at: float) -> None:
        self.execute(
            "INSERT INTO usage VALUES (?, ?, 1) ON CONFLICT (api, at) DO UPDATE SET requests = requests + 1", (api, at)
        )
