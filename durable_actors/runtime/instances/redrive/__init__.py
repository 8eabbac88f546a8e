"""Running a failed instance again from its failed call.

A redrive is a new run with the old run's id, so keys and child ids stay the same. Its history is
a copy of the old one up to the failure. The inputs that came from there on, less the failures, are
held in it, so today's code answers them afresh. The calls that failed are then simply open again.
So are those that the failure cancelled: such a child is redriven from its cancel. A cancel from
outside is somebody's decision, and is never taken back.

An instance whose undos did not all succeed is redriven for those alone. Its whole history is
copied, the close too, and `UndosRedriven` has the workflow make them again under the same keys.

The relay of a remote call has only passed on a failure or a cancel. It is told to redrive the
remote instance, whose engine decides whether that can be done.
"""
