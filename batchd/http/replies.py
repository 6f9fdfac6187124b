"""What a reply means."""

import re
import time
from collections.abc import Sequence
from urllib.parse import urlsplit

from batchd.codec import text
from batchd.config.settings import Rule
from batchd.config.templates import Template
from batchd.engine.protocols import DELIVERED, Verdict
from batchd.errors import Rejected
from batchd.http import hints
from batchd.http.wire import NoReply, Reply
from batchd.model import Scope
from batchd.redaction import excerpt

HTML_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--.{0,2000}?-->\s*)?<(!doctype\s+html|html)\b", re.I | re.S
)
FAILURE_WORDS = re.compile(rb'"(?:ok|success)"\s*:\s*false|"errors"\s*:(?!\s*(?:\[\s*\]|null|false))')
STOPS = {
    401: "Check the API's credentials",
    403: "Check the API's credentials and permissions",
    404: "Check base_url and path",
    405: "Check the method and the path",
    407: "Check the proxy's login",
}


def own_words(error: Template | None, scope: Scope) -> str | None:
    """A reason that the user has written. It may quote the reply, so it starts on the second line."""
    try:
        return f"\n{excerpt(words)}" if error and (words := text(error.render(scope))) else None
    except Rejected:
        return None


def described(reply: Reply) -> str:
    return f"HTTP {reply.status}\n{reply.excerpt()}".strip()


def by_rules(reply: Reply, rules: Sequence[Rule], scope: Scope) -> Verdict | None:
    scope = {**scope, **reply.scope()}
    for rule in rules:
        try:
            if not rule.when.render(scope):
                continue
        except Rejected:  # the reply is not of the shape that the rule is about
            continue
        error = own_words(rule.error, scope) or described(reply)
        if rule.then == "stop":
            error = f"{rule.place}: stops the run at HTTP {reply.status}.\n{error.partition(chr(10))[2]}".strip()
        wait = max(rule.wait or 0, hints.wait(reply.headers, time.time()) or 0)
        return Verdict(rule.then, error, wait=wait)
    return None


def by_status(place: str, reply: Reply, *, doubt: bool, names_record: bool) -> Verdict:
    """`doubt`: an earlier attempt may have arrived. `names_record`: the path depends on the record."""
    status, headers = reply.status, reply.headers
    if 200 <= status < 300:
        if HTML_PAGE.match(reply.body):
            return _stop(place, reply, "with a web page, such as a login form. Check base_url and the credentials")
        return DELIVERED
    if status < 400:
        location = excerpt(headers.get("Location", "").partition("?")[0])
        return _stop(
            place, reply, f"with a redirect to {location or 'nowhere'}. Put the final URL in base_url and path"
        )
    told_to_wait = "Retry-After" in headers and (status < 500 or status == 503)
    if status == 429 or told_to_wait or (status == 403 and hints.is_spent(headers)):
        return Verdict("throttled", described(reply))
    if status >= 500 or status in (408, 425) or (status == 409 and doubt):
        wait = hints.wait(headers, time.time()) if "Retry-After" in headers else None
        return Verdict("retry", described(reply), doubt=status not in (408, 425), wait=wait or 0)
    if status in STOPS and not (status == 404 and names_record):
        return _stop(
            place, reply, f"to {excerpt(urlsplit(reply.url).path) if not names_record else 'it'}. {STOPS[status]}"
        )
    return Verdict("rejected", described(reply))


def _stop(place: str, reply: Reply, cause: str) -> Verdict:
    return Verdict("stop", f"{place}: the API answers HTTP {reply.status} {cause}.\n{reply.excerpt()}".strip())


def without_reply(place: str, failure: NoReply) -> Verdict:
    if failure.lasting:
        return Verdict("stop", f"{place}: {failure}")
    return Verdict("retry", str(failure), doubt=failure.sent)


def admits_failure(reply: Reply, *, by_item: bool = False) -> bool:
    """Whether a 2xx says that something in it went wrong. `by_item`: it may be a list with a result for each record."""
    if reply.status == 207:
        return True
    if not FAILURE_WORDS.search(reply.body):
        return False
    if reply.flaw:
        return True
    if isinstance(body := reply.json(), list):
        return by_item and any(
            isinstance(item, dict) and item.get("success") is False and "errors" in item for item in body
        )
    return isinstance(body, dict) and (
        body.get("ok") is False or body.get("success") is False or bool(body.get("errors"))
    )
