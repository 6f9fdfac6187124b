"""`since` and `only_changed`."""

from datetime import UTC, date, datetime

import pytest

from batchd.config.settings import Since
from batchd.engine import since
from tests.support import eventually

TABLE = "CREATE TABLE c (id INT PRIMARY KEY, at DATETIME(6) DEFAULT NOW(6), status VARCHAR(9) DEFAULT 'PENDING')"


def by_since(field="at", start=datetime(2000, 1, 1), **more):
    query = f"SELECT id, at FROM c WHERE {field} > :since ORDER BY id"
    source = {"query": query, "params": {"since": "{{ since }}"}, "since": {"field": field, "start": start} | more}
    return {"source": source, "mark": False}


@pytest.mark.parametrize(
    "how", [{"source": {"query": "SELECT id FROM c WHERE status = 'PENDING'"}}, by_since(), by_since("id", 0)]
)
async def test_row_that_commits_late_is_delivered(batchd, db, api, how):
    """Field case 12."""
    db(TABLE)
    batchd.write(**how)
    slow = db.session()
    slow.execute("BEGIN")
    slow.execute("INSERT INTO c (id) VALUES (10)")
    db("INSERT INTO c (id) VALUES (11)")
    await batchd.run()
    slow.execute("COMMIT")
    await batchd.run()
    assert api.ids == [11, 10]


async def test_ties_are_each_sent_once_and_a_backfill_leaves_since_alone(batchd, db, api):
    """Field case 13."""
    db(TABLE)
    db.insert("c (id, at)", [(n, "2026-03-01 09:00:00.123456") for n in range(1, 6)])
    batchd.write(**by_since())
    await batchd.run()
    db.insert("c (id, at)", [(6, "2026-03-01 09:00:00.123456"), (7, "2025-01-01")])
    (await batchd.run()).has(0, delivered=1, skipped=5)
    db.insert("c (id, at)", [(8, "2026-04-01")])
    assert "is not a time" in (await batchd.run("--since", "31/12/2030")).has(2)["error"]
    (await batchd.run("--since", "2024-01-01")).has(0, delivered=2)
    assert sorted(api.ids) == list(range(1, 9))
    assert (await batchd.status())["since"] == "2026-03-01T09:00:00.123456"


async def test_row_from_the_future_hides_nothing_and_a_limit_holds_since_back(batchd, db, api):
    db(TABLE)
    db.insert("c (id, at)", [(1, "2999-01-01"), (2, "2020-01-01")])
    batchd.write(**by_since())
    await batchd.run("--limit", 1)
    await batchd.run()
    db("INSERT INTO c (id) VALUES (3)")
    await batchd.run()
    assert api.ids == [1, 2, 3]


async def test_deferred_row_is_not_lost_when_since_moves_past_it(batchd, db, api):
    db(TABLE)
    db.insert("c (id, at)", [(1, "2020-01-01"), (2, "2021-01-01")])
    batchd.write(**by_since(), api={"attempts": 1})
    api.answer = lambda request: 500 if request.ids == [1] else 200
    (await batchd.run()).has(3, deferred=1)
    api.script(200)
    (await batchd.run()).has(0, delivered=1)


async def test_newest_first_pages_move_since_only_at_the_end(batchd, api, origin):
    """Field case 28."""
    pages = {
        None: {"items": [{"id": 2, "at": "2026-03-02T00:00:00+10:00"}], "next": "b"},
        "b": {"items": [{"id": 1, "at": "2026-03-01T09:00:00Z"}]},
    }
    source = {"api": "origin", "key": "id", "records": "{{ response.items }}", "next": "{{ response.next }}"}
    source |= {
        "params": {"since": "{{ since }}", "at": "{{ cursor }}"},
        "since": {"field": "at", "start": "2026-01-01T00:00:00Z"},
    }
    batchd.write(source=source, apis={"origin": {"base_url": origin.url}})
    release = origin.hold(lambda request: "at" in request.query, lambda request: pages[request.query.get("at")])
    run = await batchd.start_run()
    await eventually(lambda: api.accepted and origin.in_flight)
    await run.end()
    release.set()
    assert (await batchd.status())["since"] is None
    (await batchd.run()).has(0, delivered=2)
    (await batchd.run()).has(0, skipped=2)
    assert [each.query["since"] for each in origin.requests] == ["2026-01-01T00:00:00Z"] * 3 + [
        "2026-03-01T13:50:00Z"
    ] * 2


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ([9, 1000], 400),
        (["9", "1000"], 400),
        (["2026-03-01", None], date(2026, 3, 1)),
        (["2026-03-01T10:00:00Z", "2026-03-01T10:00:00.5Z"], datetime(2026, 3, 1, 9, 50, 0, 500000, UTC)),
        ([1772359200000], 1772358600000),
        (["rev-a", "rev-b"], "rev-b"),
    ],
)
def test_since_has_the_fields_type(seen, expected):
    settings = Since(field="at")
    highest = since.highest(settings, [{"at": value} for value in seen], None)
    assert since.value_for_run(settings, since.advance(None, highest, datetime.now(UTC))) == expected
