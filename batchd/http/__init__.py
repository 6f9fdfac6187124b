"""APIs as sources and sinks."""
