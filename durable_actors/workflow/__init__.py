"""What users write against, and the machine that replays it: events in, commands out.

Nothing here touches a clock, a thread, a disk or a socket.
"""
