"""The keys that a run has read.

They are logged a page at a time, and indexed only when someone asks: a read in key order never does.
"""

import msgspec

from batchd.store.database import Section, as_json, threaded


def log_keys(section: Section, run: int, pass_number: int, digests: dict[str, int]) -> None:
    section.execute("INSERT INTO seen_log VALUES (?, ?, ?)", (run, pass_number, as_json(digests)))


class SeenKeys(Section):
    async def among(self, run: int, keys: list[str]) -> dict[str, list[int]]:
        """For each of `keys` that the run has read: its last digest, and the pass that read it."""
        while (found := await self._among(run, keys)) is None:
            pass
        return found

    @threaded
    def _among(self, run: int, keys: list[str]) -> dict[str, list[int]] | None:
        pages = self.execute("SELECT rowid FROM seen_log WHERE run = ? ORDER BY rowid LIMIT 5", (run,)).fetchall()
        for page in pages:
            with self.transaction():
                self.execute(
                    "REPLACE INTO seen SELECT run, each.key, each.value, pass FROM seen_log, json_each(keys) AS each"
                    " WHERE seen_log.rowid = ?",
                    page,
                )
                self.execute("DELETE FROM seen_log WHERE rowid = ?", page)
        if len(pages) == 5:
            return None
        found = self.one(
            "SELECT json_group_object(seen.key, json_array(digest, pass)) FROM json_each(?) AS given"
            " CROSS JOIN seen ON run = ? AND seen.key = given.value",
            as_json(keys),
            run,
        )
        return msgspec.json.decode(found, type=dict[str, list[int]])
