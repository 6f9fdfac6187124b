"""A run's summary, as text, mail and requests."""
