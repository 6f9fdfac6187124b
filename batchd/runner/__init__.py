"""Owns the store and the shared API limits, builds a job's parts and runs it."""
