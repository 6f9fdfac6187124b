"""Writes TOML files from the templates in assets."""

import json
import re
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined


def toml(value: object) -> str:
    """JSON's strings and lists are TOML's too."""
    return json.dumps(value, ensure_ascii=False)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else toml(name)


def render(name: str, **values: Any) -> str:
    """The files that batchd writes are full of {{ }}, so their own templates use << >> and <% %>."""
    jinja = Environment(
        variable_start_string="<<",
        variable_end_string=">>",
        block_start_string="<%",
        block_end_string="%>",
        trim_blocks=True,
        undefined=StrictUndefined,
        keep_trailing_newline=True,
    )
    jinja.filters |= {
        "toml": toml,
        "key": _key,
        "table": lambda pairs: ", ".join(f"{_key(k)} = {toml(v)}" for k, v in pairs.items()),
    }
    return jinja.from_string(
        files("batchd.cli").joinpath("assets", f"{name}.jinja").read_text(encoding="utf-8")
    ).render(values)
