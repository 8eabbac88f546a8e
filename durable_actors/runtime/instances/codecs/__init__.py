"""What a failing codec means for an instance."""
