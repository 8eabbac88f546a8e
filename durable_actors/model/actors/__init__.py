"""What is stored and shown of actors."""
