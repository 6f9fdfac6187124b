"""The four steps of a run: read, deliver, settle and mark. Knows nothing of HTTP or SQL."""
