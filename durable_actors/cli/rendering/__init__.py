"""From answers to text and JSON."""
