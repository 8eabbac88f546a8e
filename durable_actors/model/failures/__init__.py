"""How an exception is stored, and recognised again in another process."""
