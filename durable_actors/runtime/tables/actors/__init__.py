"""The rows that actors have, and typed reads and writes of them."""
