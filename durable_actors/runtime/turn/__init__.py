"""What an actor may use during a turn of the loop, and the effects that it leaves for later."""
