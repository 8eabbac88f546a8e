"""How much room a store has, what takes it, and how some is won back."""
