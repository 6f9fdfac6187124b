"""Who may be mailed."""

import re
from email.utils import getaddresses
from fnmatch import fnmatchcase
from typing import Any

from batchd.config.settings import Smtp
from batchd.errors import UsageError

ADDRESS = re.compile(r"[^\s@<>,;%!\"]+@[^\s@<>,;]+")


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
