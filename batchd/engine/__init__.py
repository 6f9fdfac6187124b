"""The four steps of a run: read, deliver, settle and mark. Imports no connector."""
