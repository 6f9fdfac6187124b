"""Where a report goes, and who may be mailed."""

import re
from email.utils import getaddresses
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult

from batchd.config.convert import Place, convert
from batchd.config.kinds import HttpUrl
from batchd.config.settings import Smtp
from batchd.config.templates import Template
from batchd.errors import UsageError
from batchd.model import Scope

ADDRESS = re.compile(r"[^\s@<>,;%!\"]+@[^\s@<>,;]+")
OF_THE_RUN = {"run", "summary"}
"""A report's variables that have no value until a run has ended."""


def addresses(place: str, typed: Any) -> list[str]:
    texts = [str(each) for each in (typed if isinstance(typed, list) else [typed])]
    found = [address for _, address in getaddresses(texts)]
    if not found or not all(map(ADDRESS.fullmatch, found)) or not "".join(texts).isprintable():
        raise UsageError(f'{place}: must be mail addresses, such as "ops@example.com".')
    return found


def allowed(place: str, typed: Any, smtp: Smtp) -> list[str]:
    found = addresses(place, typed)
    for address in found if smtp.allow is not None else ():
        if not any(fnmatchcase(address.lower(), pattern.lower()) for pattern in smtp.allow or ()):
            raise UsageError(f"{place}: {address} matches no pattern of smtp.allow. Add one, or change the address.")
    return found


def url_of(template: Template, scope: Scope) -> SplitResult:
    """A report's URL. Vars and secrets may be whole parts of it, but what comes from a run is only ever a value."""

    def encoded(match: re.Match[str]) -> str:
        if Template(template.place, match[0]).variables & OF_THE_RUN:
            return f"{{{{ ({match[1]}) | string | urlencode | replace('/', '%2F') }}}}"
        return match[0]

    source = re.sub(r"\{\{(.*?)\}\}", encoded, template.source) if isinstance(template.source, str) else template.source
    url: SplitResult = convert(source, HttpUrl, Place(template.place, Path(), scope))
    return url
