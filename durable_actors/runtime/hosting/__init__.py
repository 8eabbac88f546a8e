"""What the loop needs of any kind of actor, and the cache of those that are in memory."""
