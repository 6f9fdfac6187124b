"""The files under etc/, as they are, but for their hosts and their long waits. The APIs are stand-ins."""

import json
import re
import shutil
import time
from datetime import datetime
from decimal import Decimal
from urllib.parse import parse_qsl

import pytest

from tests.support.project import ROOT, TOKEN

BAD = "user2@example.com"


@pytest.fixture
def example(batchd, db):
    db(
        "CREATE TABLE customers (id INT PRIMARY KEY, email TEXT, full_name TEXT, remote_id TEXT,"
        " sync_status VARCHAR(9) DEFAULT 'PENDING', updated_at DATETIME DEFAULT NOW() ON UPDATE NOW())"
    )
    db.insert("customers (id, email, full_name)", [(n, f"user{n}@example.com", f"User {n}") for n in (1, 2, 3)])

    async def run(name, *options, database=db.url):
        text = (ROOT / "etc/examples" / f"{name}.toml").read_text()
        text = re.sub(r'base_url = "https://[^/"]+', f'base_url = "{batchd.api_url}', text)
        text = re.sub(r'wait = "\w+"', 'wait = "10ms"', re.sub(r'"mysql://[^"]+"', f'"{database}"', text))
        batchd.file.write_text(text)
        batchd.environment["API_TOKEN"] = TOKEN
        shutil.copy(ROOT / "etc/examples/connectors.py", batchd.directory)
        return await batchd.run(*options, job=re.search(r"\[jobs\.(\w+)", text)[1])

    return run


def hubspot(request):
    inputs = request.json["inputs"]
    bad = [each["objectWriteTraceId"] for each in inputs if each["properties"]["email"] == BAD]
    good = [each["objectWriteTraceId"] for each in reversed(inputs) if each["objectWriteTraceId"] not in bad]
    results = [{"id": f"r{each}", "objectWriteTraceId": each} for each in good]
    return 207, {"results": results, "errors": [{"message": "bad mail", "context": {"objectWriteTraceId": bad}}]}


def salesforce(request):
    failure = {"success": False, "errors": [{"statusCode": "INVALID_EMAIL_ADDRESS", "message": "bad mail"}]}
    return [
        failure if each["Email"] == BAD else {"id": f"r{each['LastName'][-1]}", "success": True, "errors": []}
        for each in request.json["records"]
    ]


def elasticsearch(request):
    assert request.body.endswith(b"\n")
    ids = [json.loads(line)["index"]["_id"] for line in request.body.splitlines()[::2]]
    statuses = {1: 201, 2: 400, 3: 429 if len(ids) > 1 else 201}
    return {
        "errors": len(ids) > 1,
        "items": [{"index": {"status": statuses[n], "error": {"reason": "bad mail"}}} for n in ids],
    }


def braze(request):
    errors = [
        {"type": "bad mail", "index": n} for n, each in enumerate(request.json["attributes"]) if each["email"] == BAD
    ]
    return 201, {"message": "success", "errors": errors}


def stripe(request):
    form = dict(parse_qsl(request.body.decode()))
    assert request.key
    return (
        (400, {"error": {"message": "bad mail"}}) if form["email"] == BAD else {"id": f"r{form['metadata[shop_id]']}"}
    )


def shopify(request):
    email = request.json["variables"]["input"]["email"]
    result = (
        {"customer": None, "userErrors": [{"message": "bad mail"}]}
        if email == BAD
        else {"customer": {"id": f"r{email[4]}"}, "userErrors": []}
    )
    return {"data": {"customerCreate": result}}


def airtable(request):
    emails = [each["fields"]["Email"] for each in request.json["records"]]
    return (
        (422, {"error": {"message": "bad mail"}})
        if BAD in emails
        else {"records": [{"id": f"r{each[4]}"} for each in emails]}
    )


def slack(request):
    email = request.json["text"].split()[-1]
    return {"ok": False, "error": "bad mail"} if email == BAD else {"ok": True, "ts": f"r{email[4]}"}


@pytest.mark.parametrize(
    ("stand_in", "throttles", "has_ids"),
    [
        (hubspot, [429, 423, (477, {}, {"Retry-After": "0"})], True),
        (salesforce, [(403, [{"errorCode": "REQUEST_LIMIT_EXCEEDED"}])], True),
        (elasticsearch, [], False),
        (braze, [(429, {}, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1700000000"})], False),
        (stripe, [429], True),
        (shopify, [(429, {}, {"Retry-After": "0.1"}), {"errors": [{"extensions": {"code": "THROTTLED"}}]}], True),
        (airtable, [429], True),
        (slack, [(429, {}, {"Retry-After": "1"})], True),
    ],
)
async def test_real_api_shapes_are_handled_by_config_alone(example, db, api, stand_in, throttles, has_ids):
    pending = list(throttles)
    api.answer = lambda request: pending.pop(0) if pending else stand_in(request)
    result = (await example(stand_in.__name__)).has(3, delivered=2, rejected=1, error=None)
    assert "bad mail" in result["reasons"][0]["reason"]
    marked = db("SELECT id, remote_id FROM customers WHERE sync_status = 'SYNCED' ORDER BY id")
    assert marked == [(n, f"r{n}" if has_ids else None) for n in (1, 3)]


async def test_github(example, db, api):
    db("CREATE TABLE issues (id BIGINT PRIMARY KEY, title TEXT, author TEXT)")
    issues = [{"id": n, "title": "t", "user": {"login": "me"}, "updated_at": "2026-05-01T10:00:00Z"} for n in (1, 2)]
    spent = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(int(time.time()))}
    api.script(
        (200, issues[:1], {"Link": f'<{api.url}/repositories/1/issues?page=2>; rel="next"'}),
        (403, {}, spent),
        issues[1:],
    )
    (await example("github")).has(0, delivered=2)
    assert db("SELECT * FROM issues ORDER BY id") == [(1, "t", "me"), (2, "t", "me")]
    assert "since" not in api.requests[0].query


async def test_orders_from_link_pages_into_a_table_incrementally(example, db, api):
    db("CREATE TABLE orders (id INT PRIMARY KEY, total DECIMAL(9,2), updated_at DATETIME)")
    orders = [{"id": n, "total": 1.5, "updated_at": f"2026-06-0{n}T10:00:00Z", "other": 1} for n in (1, 2, 3)]

    def answer(request):
        due, start = (
            [each for each in orders if each["updated_at"] >= request.query["updated_since"]],
            int(request.query.get("at", 0)),
        )
        link = {"Link": f'<{request.rel_url.update_query(at=start + 2)}>; rel="next"'} if due[start + 2 :] else {}
        return 200, {"orders": due[start : start + 2]}, link

    api.answer = answer
    (await example("orders-into-table")).has(0, delivered=3, pages=2)
    orders[0] |= {"total": 9.99, "updated_at": "2026-06-04T10:00:00Z"}
    (await example("orders-into-table")).has(0, delivered=1, skipped=1)
    assert api.requests[-1].query["updated_since"] == "2026-06-03T09:50:00Z"
    assert db("SELECT total, updated_at FROM orders WHERE id = 1") == [(Decimal("9.99"), datetime(2026, 6, 4, 10))]


async def test_graphql_cursor_in_a_post_body(example, db, api):
    db("CREATE TABLE products (id VARCHAR(9) PRIMARY KEY, title TEXT)")

    def answer(request):
        last = request.json["variables"]["after"] == "a"
        info = {"endCursor": "b" if last else "a", "hasNextPage": not last}
        return {"data": {"products": {"nodes": [{"id": info["endCursor"], "title": "t"}], "pageInfo": info}}}

    api.answer = answer
    (await example("graphql-cursor")).has(0, pages=2)
    assert db.column("SELECT id FROM products ORDER BY id") == ["a", "b"]


@pytest.mark.parametrize(
    ("at", "start", "hours"),
    [("2027-04-05T02:30", "2027-04-04T00:00+11:00", 25), ("2027-10-04T02:30", "2027-10-03T00:00+10:00", 23)],
)
async def test_yesterdays_usage_on_the_day_the_clocks_change(example, api, at, start, hours):
    def answer(request):
        if request.path == "/events":
            return 200
        events = range(int(request.query["from"]), int(request.query["to"]), 3600)[int(request.query["offset"]) :]
        return {"events": [{"id": each} for each in events[:10]]}

    api.answer = answer
    (await example("usage-yesterday", "--at", at)).has(0, delivered=hours, requests=1)
    assert json.loads(api.requests[-1].body.splitlines()[0]) == {"id": datetime.fromisoformat(start).timestamp()}


async def test_all_pages_sorted_and_totalled_into_one_message(example, api):
    payments = [
        {"id": n, "amount": amount, "state": "paid" if n else "open"} for n, amount in enumerate([9, 0.1, 0.7, 0.2])
    ]
    api.answer = lambda request: 200 if request.method == "POST" else payments[int(request.query["page"]) - 1 :][:1]
    (await example("one-message")).has(0, delivered=3, skipped=1, requests=1)
    body = api.requests[-1].json
    assert (body["count"], body["total"], [each["id"] for each in body["payments"]]) == (3, Decimal("1.0"), [2, 3, 1])


async def test_changed_rows_from_a_read_only_database(example, db, api):
    url = db.url_at(db.server.port, f"{db.user('SELECT')}:s3cret-pw")
    (await example("read-only-database", database=url)).has(0, delivered=3)
    db("UPDATE customers SET email = 'new' WHERE id = 2")
    db("UPDATE customers SET full_name = 'not sent' WHERE id = 3")
    (await example("read-only-database", database=url)).has(0, delivered=1)
    assert (api.requests[-1].path, api.requests[-1].json) == ("/v1/contacts/2", {"email": "new"})


async def test_python_connector(example, api):
    def answer(request):
        if request.path == "/api/tickets":
            return {"ids": [3], "next": None} if request.query else {"ids": [1, 2], "next": 2}
        return (
            200
            if request.method == "POST"
            else {"id": (number := int(request.path[-1])), "subject": "" if number == 2 else "Hi"}
        )

    api.answer = answer
    (await example("python-connector")).has(3, delivered=2, rejected=1)
    assert sorted(each for request in api.requests if request.key for each in request.ids) == [1, 3]
