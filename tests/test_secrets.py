"""Promise 9: secrets stay out of everything."""

import base64
import html
import json
from urllib.parse import quote, quote_plus

import pytest
from aiohttp import ClientSession
from hypothesis import assume, given
from hypothesis import strategies as st

from batchd import redaction
from tests.support import eventually, free_port
from tests.support.project import TOKEN


@given(st.text("abcXYZ019+/=&% \"'<é\\", min_size=8, max_size=20), st.text("xy:", max_size=3))
def test_secret_is_masked_in_any_encoding(secret, prefix):
    assume(sum(map(str.isalnum, secret)) > 3)
    forms = [
        secret,
        quote(secret, safe=""),
        quote_plus(secret),
        quote(quote(secret)),
        json.dumps(secret)[1:-1],
        html.escape(secret),
    ]
    forms += [
        secret.encode().hex(),
        *(encode((prefix + secret).encode()).decode() for encode in (base64.b64encode, base64.urlsafe_b64encode)),
    ]
    for form in forms:
        assert len(redaction._pattern(secret).sub("", form)) <= 7


async def test_no_secret_appears_in_any_output_page_metric_or_history(batchd, db, api, smtp):
    """With field case 23."""
    db.customers(3)
    user, port = db.user("ALL", "db-pass-9x"), free_port()
    batchd.write(
        job={
            "report": [{"to": "ops@example.com"}, {"url": f"http://127.0.0.1:{free_port()}/hook-path-77"}],
            "concurrency": 1,
        },
        api={"params": {"api_key": "demo+key"}},
        sink={"body": {"id": "{{ record.id }}", "signed": "{{ token | b64encode }}"}},
        mark={"rejected": {"status": "FAILED", "note": "{{ error }} {{ response }}"}},
        database={"url": db.url_at(db.server.port, f"{user}:db-pass-9x")},
        daemon={"listen": f"127.0.0.1:{port}", "listen_token": "listen-pass-5", "log_level": "debug"},
        smtp=smtp.settings,
    )

    def echo(request):
        seen = [
            request.raw_path,
            request.query["api_key"],
            request.headers["Authorization"],
            request.json,
            quote(TOKEN, safe=""),
        ]
        return 422 if request.ids == [1] else 401, {"error": seen}

    api.answer = echo
    seen = []
    async with batchd.daemon(), ClientSession(headers={"Authorization": "Bearer listen-pass-5"}) as browser:
        for command in (
            ["check", "--connect"],
            ["run", "j", "--dry-run"],
            ["run", "j"],
            ["status"],
            ["runs"],
            ["log", 1],
            ["failures", "j"],
        ):
            await batchd(*command)
            await batchd(*command, "--json")
        for path in ("/", "/runs/1", "/metrics"):
            seen.append(await (await browser.get(f"http://127.0.0.1:{port}{path}")).text())
        await eventually(lambda: smtp.mails)
    seen += [
        batchd.everything_printed(),
        *(mail.get_body(("plain",)).get_content() for mail in smtp.mails),
        str(db("SELECT * FROM c")),
    ]
    everything = "".join(seen) + "".join(path.read_bytes().decode("latin-1") for path in batchd.state.iterdir())
    assert "HTTP 401" in seen[0]
    assert "***" in seen[-1]
    for secret in (
        "zq9wx",
        base64.b64encode(TOKEN.encode()).decode()[4:16],
        "demo+key",
        "demo%2Bkey",
        "db-pass",
        "listen-pass",
        "hook-path",
    ):
        assert secret not in everything


@pytest.mark.parametrize(
    ("stored", "api_settings"),
    [
        ("Bearer sk-live-99 ", {"headers": {"Authorization": "{{ token }}"}}),
        (
            '{"user": "me", "key": "sk-live-99"}',
            {
                "headers": None,
                "auth": {
                    "type": "basic",
                    "username": "{{ (token | from_json).user }}",
                    "password": "{{ (token | from_json).key }}",
                },
            },
        ),
        ("unused", {"headers": None, "auth": {"type": "basic", "username": "sk-live-99"}}),
        ("unused", {"headers": {"X-Statuspage-Token": "sk-live-99"}}),
    ],
)
async def test_part_of_a_secret_is_masked_too(batchd, db, api, stored, api_settings):
    db.customers(1)
    batchd.environment["TOKEN"] = stored
    batchd.write(api=api_settings)
    api.script((401, {"error": "Invalid key sk-live-99"}))
    assert "Invalid key ***" in (await batchd.run())["error"]
    assert "Invalid key ***" in (await batchd("status")).has(0).out
