"""The TOML file as frozen, typed settings."""
