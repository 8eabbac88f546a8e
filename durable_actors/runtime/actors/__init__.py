"""Actors that have stored state, and are called by their ids.

All that is addressed to any of them goes through one line, in the order of its arrival. So a lock
or an `atomic` finds its place among the messages of several actors, and a method's tells are taken
in the commit that stores its changes.

    arrivals   checks what clients and runs send, and puts it in the line
    turns      gives a free actor its message at once, and otherwise keeps that in its inbox
    steps      runs `def` methods;  runs  starts and ends the instances of async ones
    changes    stores what a method has done;  answers  says how its message has ended
    locks      grants locks and atomics;  deadlocks  looks for a cycle of waits
"""
