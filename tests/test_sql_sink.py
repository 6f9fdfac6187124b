"""Upserts into a table."""

import asyncio
import json
from datetime import date, datetime
from decimal import Decimal

import pytest

from tests.support import eventually


@pytest.fixture
def write(batchd, api):
    def write(records, job=None, **sink):
        api.script(records)
        batchd.write(
            job=job, source={"api": "crm", "key": "id"}, sink={"database": "shop", "table": "t", "key": "id"} | sink
        )

    return write


async def test_values_are_converted_by_column_type_and_never_cut(batchd, db, write, set_global):
    """Field case 29."""
    set_global("sql_mode", "")
    set_global("time_zone", "+10:00")
    db(
        "CREATE TABLE t (id INT PRIMARY KEY, at DATETIME, day DATE, tags TEXT, meta JSON, name VARCHAR(5), n TINYINT,"
        " price DECIMAL(6,2), flag BOOL, uid BINARY(16), latin TEXT CHARACTER SET latin1,"
        " mine VARCHAR(9) DEFAULT 'mine')"
    )
    good = {
        "id": 1,
        "at": "2027-03-01T10:00:00.9Z",
        "day": "2027-03-01",
        "tags": ["a", "'\\"],
        "meta": {"a": 1.5},
        "NAME": "é😀",
    }
    good |= {"n": "12", "price": 1.5, "flag": True, "uid": "00000000-0000-0000-0000-0000000000ff", "unknown": 1}
    bad = [
        {"name": "too long"},
        {"name": "five  "},
        {"n": 300},
        {"n": 1.5},
        {"price": 1.005},
        {"at": "soon"},
        {"latin": "😀"},
    ]
    write([good, *({"id": n} | fields for n, fields in enumerate(bad, 2)), {"id": 20, "name": None}])
    (await batchd.run()).has(3, delivered=2, rejected=len(bad))
    assert db.column("SELECT id FROM t ORDER BY id") == [1, 20]
    [(at, day, tags, meta, *rest)] = db(
        "SELECT at, day, tags, meta, name, n, price, flag, uid, mine FROM t WHERE id = 1"
    )
    assert (at, day, json.loads(tags), json.loads(meta)) == (
        datetime(2027, 3, 1, 20),
        date(2027, 3, 1),
        good["tags"],
        good["meta"],
    )
    assert rest == ["é😀", 12, Decimal("1.50"), 1, bytes(15) + b"\xff", "mine"]


async def test_older_version_never_overwrites_and_other_columns_are_untouched(batchd, db, write):
    db("CREATE TABLE t (id INT PRIMARY KEY, v INT, name TEXT, mine TEXT)")
    db.insert("t", [(1, 5, "old", "a"), (2, 5, "old", "b"), (3, None, "old", "c")])
    columns = {"v": "{{ record.rev }}", "id": "{{ record.id }}", "name": "{{ record.who.name }}"}
    write(
        [{"id": n, "rev": rev, "who": {"name": "new"}} for n, rev in ((1, 4), (2, 6), (3, 1))],
        columns=columns,
        version="v",
    )
    (await batchd.run()).has(0, delivered=3)
    assert db("SELECT * FROM t ORDER BY id") == [(1, 5, "old", "a"), (2, 6, "new", "b"), (3, 1, "new", "c")]


async def test_clash_on_another_unique_index_never_updates_another_row(batchd, db, write):
    db("CREATE TABLE t (id INT PRIMARY KEY, email VARCHAR(9) UNIQUE, name TEXT)")
    db.insert("t", [(1, "a", "first"), (3, "c", "third")])
    write([{"id": 2, "email": "a", "name": "second"}, {"id": 3, "email": "c", "name": "new"}])
    (await batchd.run()).has(3, delivered=1, rejected=1)
    assert db("SELECT * FROM t ORDER BY id") == [(1, "a", "first"), (3, "c", "new")]


async def test_statements_stay_under_max_allowed_packet(batchd, db, write, set_global):
    db("CREATE TABLE t (id INT PRIMARY KEY, body MEDIUMTEXT)")
    set_global("max_allowed_packet", 2**16)
    write([{"id": n, "body": "é" * (40000 if n == 7 else 5000)} for n in range(50)])
    assert "max_allowed_packet" in (await batchd.run()).has(3, delivered=49, rejected=1)["reasons"][0]["reason"]


async def test_deadlock_is_retried(batchd, db, write):
    db("CREATE TABLE t (id INT PRIMARY KEY, n INT)")
    db.insert("t", [(n, 0) for n in range(1, 200)])
    write([{"id": 1, "n": 1}, {"id": 2, "n": 1}])
    app = db.session()
    app.execute("BEGIN")
    app.execute("UPDATE t SET n = 9 WHERE id > 1")  # the larger transaction wins a deadlock
    run = await batchd.start_run()
    await eventually(lambda: db("SELECT 1 FROM information_schema.processlist WHERE info LIKE 'INSERT%VALUES (1,1)%'"))
    await asyncio.sleep(0.1)
    app.execute("UPDATE t SET n = 9 WHERE id = 1")
    app.execute("COMMIT")
    (await run.wait()).has(0, delivered=2, requests=1)
    assert db.column("SELECT n FROM t WHERE id < 3") == [1, 1]


@pytest.mark.parametrize(
    ("sink", "words"),
    [
        ({"key": "name"}, "(name) is not a unique index of t. Use (id)"),
        ({"columns": {"nmae": "x"}}, 'has no column "nmae". Did you mean "name"?'),
        ({"columns": {"name": "x"}}, 'must set "id"'),
    ],
)
async def test_mistake_is_named_before_anything_is_fetched(batchd, db, api, write, sink, words):
    db("CREATE TABLE t (id INT PRIMARY KEY, name TEXT)")
    write([], **sink)
    assert words in (await batchd.run()).has(2)["error"]
    assert api.requests == []


async def test_some_columns_of_a_row_that_exists_are_enough(batchd, db, write):
    db("CREATE TABLE t (id VARCHAR(9) PRIMARY KEY, name TEXT NOT NULL, score INT, at DATETIME)")
    db.insert("t (id, name)", [("a", "first"), ("b", "second")])
    write([{"id": "a", "score": 5}, {"id": "b", "score": None}, {"id": "new", "score": 6}])
    (await batchd.run()).has(3, delivered=2, rejected=1)
    assert db("SELECT id, name, score FROM t ORDER BY id") == [("a", "first", 5), ("b", "second", None)]


async def test_time_that_is_out_of_range_rejects_only_its_record(batchd, db, write, set_global):
    set_global("time_zone", "-05:00")
    db("CREATE TABLE t (id INT PRIMARY KEY, at DATETIME)")
    write([{"id": n, "at": at} for n, at in enumerate(["0001-01-01T00:00:00Z", 20270301090000, 1803891600])])
    (await batchd.run()).has(3, delivered=1, rejected=2)
    assert db("SELECT * FROM t") == [(2, datetime(2027, 3, 1, 4))]


async def test_records_of_mixed_shapes_share_statements_unless_their_order_matters(batchd, db, write):
    db("CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT)")
    write([{"id": n, "ab"[n % 2]: n, f"other{n}": 1} for n in range(40)])
    assert (await batchd.run("--dry-run"))["messages"][0]["sql"].count("INSERT") == 2
    write([{"id": 1, "a": 1, "b": 1}, {"id": "1", "a": 2}], per="run")
    await batchd.run()
    assert db("SELECT * FROM t") == [(1, 2, 1)]
