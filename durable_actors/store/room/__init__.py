"""What takes the room of a store, and how some is won back."""
