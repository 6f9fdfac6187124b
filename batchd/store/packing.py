"""Values as stored bytes, with their exact types: pickle, held to plain data."""

import copyreg
import io
import pickle
from typing import Any
from zoneinfo import ZoneInfo

DATA = {
    *(("datetime", name) for name in ("date", "time", "datetime", "timedelta", "timezone")),
    ("decimal", "Decimal"),
    ("zoneinfo", "ZoneInfo"),
    *(("batchd.model", name) for name in ("Time", "Unreadable", "Vintage")),
}

# By default a ZoneInfo is rebuilt through getattr, which the list above must not allow.
copyreg.pickle(ZoneInfo, lambda zone: (ZoneInfo, (zone.key,)))


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in DATA:
            raise pickle.UnpicklingError(f"{module}.{name} is not data")
        return super().find_class(module, name)


def pack(value: Any) -> bytes:
    return pickle.dumps(value, protocol=5)


def unpack(data: bytes) -> Any:
    return _DataOnly(io.BytesIO(data)).load()
