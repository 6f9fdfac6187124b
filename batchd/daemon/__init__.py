"""The long-running process: schedule, reload, signals, systemd, control socket, metrics and status page."""
