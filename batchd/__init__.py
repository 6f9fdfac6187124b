"""Moves large datasets into rate-limited APIs. The names here are what a Python connector may use."""

from batchd.errors import Rejected
from batchd.model import Api, Context, Page, Record, Response

__all__ = ["Api", "Context", "Page", "Record", "Rejected", "Response"]
__version__ = "0.1.0"
