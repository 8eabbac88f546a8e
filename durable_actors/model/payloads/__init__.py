"""What a codec is, and how it is applied to the user's data in events, rows and requests."""
