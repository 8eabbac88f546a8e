"""The command as a process: its signals, children, logs and bundle."""
