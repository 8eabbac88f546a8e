"""From the words of a command line to values, calls and options."""
