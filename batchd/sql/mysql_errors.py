"""What MySQL's errors mean for the caller."""

import ssl

from batchd.errors import BatchdError, TimedOut, Unavailable
from batchd.model import PATIENCE
from batchd.redaction import excerpt
from batchd.sql.driver import Refused
from batchd.sql.mysql_protocol import NO_TLS

DUPLICATE, DEADLOCK, NO_TABLE, OUT_OF_RANGE = 1062, 1213, 1146, 1690
NO_GRANT, TOO_SLOW = (1142, 1143), (1969, 3024)
BUSY = {1040, 1203, 1226, 1205, DEADLOCK, 1020, 1412, 3572}
"""Too many connections, and lock conflicts: the server is there, and will have time for us."""
GONE = {0, 1053, 1152, 1158, 1159, 1160, 1161, 1317, 1927, 2003, 2006, 2013, 2055, 4031}
"""A lost connection, a shutdown, and a statement that was killed."""
DATA = {1048, DUPLICATE, 1264, 1265, 1267, 1270, 1292, 1300, 1364, 1365, 1366, 1367, 1406, 1416, 1451, 1452, 1526}
DATA |= {1586, 1644, OUT_OF_RANGE, 3140, 3819, 3854, 3988, 4025}
FIXES = {
    **dict.fromkeys((1044, 1045, 1698), "Check the user, the password and the grants."),
    **dict.fromkeys(NO_GRANT, "GRANT it to this user."),
    1049: "Check the name at the end of the url.",
    1046: "Add the database's name to the end of the url.",
    NO_TLS: 'Turn TLS on there, or set tls = "off" if the network can be trusted.',
}


class Deadlock(Unavailable):
    """The transaction was rolled back, and can be repeated at once."""


def explain(place: str, error: Exception, timeout: float) -> BatchdError:
    cause = error.__cause__ or error
    if isinstance(cause, ssl.SSLCertVerificationError):
        return Refused(f"{place}: the server's certificate is not trusted: {cause.verify_message}. Set ca_file.")
    if isinstance(error, TimeoutError):
        return TimedOut(
            f"{place}: the server has not answered in time. If it needs longer, raise timeout.", patience=2 * timeout
        )
    code, words = (
        error.args[:2] if len(error.args) > 1 and not isinstance(error, OSError) else (0, "the connection is lost")
    )
    words = excerpt(str(words), 300).rstrip(".")
    if code in BUSY:
        return (Deadlock if code == DEADLOCK else Unavailable)(f"{place}: {words} ({code}).", patience=PATIENCE)
    if code in TOO_SLOW:
        return TimedOut(f"{place}: {words}.", patience=2 * timeout)
    if code in GONE:
        fix = " Check the url, and that the server is up." if code == 2003 else ""
        return Unavailable(f"{place}: {words}.{fix}", patience=max(10, 2 * timeout))
    if code in DATA:
        return Refused(f"MySQL error {code}\n{words}", code, by_data=True)
    return Refused(f"{place}: {words} ({code}). {FIXES.get(code, '')}".strip(), code)
