"""Parses arguments, calls, prints. Imports are late here: each command pays only for what it uses."""
