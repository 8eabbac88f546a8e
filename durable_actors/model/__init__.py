"""Plain data that every layer shares: events, messages, options, errors and values."""
