"""Picking and dismissing kept records."""

from contextlib import suppress

from batchd.codec import from_json, key_text
from batchd.config.settings import Job
from batchd.errors import UsageError
from batchd.model import Outcome
from batchd.store import Store


async def pick(store: Store, job: Job, typed: list[str]) -> list[str] | None:
    """The stored keys for what `--key` was given: a key as `failures` prints it, in text or in JSON."""
    keys = []
    for text in typed:
        forms = [text, key_text(text)]
        with suppress(ValueError):
            forms.append(key_text(from_json(text)))
        found = await store.kept.among(job.name, forms)
        if (key := next((form for form in forms if form in found), None)) is None:
            raise UsageError(
                f'--key: {job.name} keeps no record with the key "{text}". See `batchd failures {job.name}`.'
            )
        keys.append(key)
    return keys or None


async def dismiss(store: Store, job: Job, keys: list[str] | None) -> int:
    """Give records up. They are remembered as rejected, so that they are not sent until they change."""
    count = 0
    async for page in store.kept.picked(job.name, keys):
        for each in page:
            if each.superseded:
                each.queue_newer_version()
            else:
                each.outcome, each.dismissed = Outcome.REJECTED.value, True
        await store.kept.write(job.name, page)
        await store.kept.write(job.name, drop=[each.key for each in page if each.gone and each.dismissed])
        count += len(page)
    return count
