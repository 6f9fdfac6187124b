"""The JSON Schema of the file, for editors."""

from typing import Any, Literal, get_args, get_origin

from batchd.config.convert import keys, shape
from batchd.config.settings import Settings

SCALARS: dict[Any, dict[str, Any]] = {
    str: {"type": "string"},
    int: {"type": "integer", "minimum": 1},
    bool: {"type": "boolean"},
    Any: {},
}


def schema() -> dict[str, Any]:
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "batchd.toml", **_of(Settings)}


def _of(hint: Any) -> dict[str, Any]:
    form = shape(hint)
    options = [form.parser.schema] if form.parser else [_bare(option) for option in form.options]
    result = options[0] if len(options) == 1 else {"oneOf": options}
    return result | ({"description": form.description[0].upper() + form.description[1:]} if form.description else {})


def _bare(kind: Any) -> dict[str, Any]:
    if get_origin(kind) is tuple:
        one = _of(get_args(kind)[0])
        return {"anyOf": [one, {"type": "array", "items": one}]}
    if get_origin(kind) is dict:
        return {"type": "object", "additionalProperties": _of(get_args(kind)[1])}
    if get_origin(kind) is Literal:
        return {"enum": list(get_args(kind))}
    if kind in SCALARS:
        return SCALARS[kind]
    return {
        "type": "object",
        "properties": {key: _of(info.type) for key, info in keys(kind).items()},
        "required": [key for key, info in keys(kind).items() if info.required],
        "additionalProperties": False,
    }
