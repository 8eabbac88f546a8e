"""What clients are shown of the store. Nothing here writes, or runs workflow code."""
