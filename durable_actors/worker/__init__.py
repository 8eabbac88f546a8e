"""Worker actors, which run activities."""
