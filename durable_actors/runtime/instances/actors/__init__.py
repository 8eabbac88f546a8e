"""What an instance has to do with actors."""
