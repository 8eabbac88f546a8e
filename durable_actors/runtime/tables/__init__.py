"""Where each thing lives in the store, and typed reads and writes of it."""
