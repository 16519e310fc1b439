"""The thread that samples the program's stacks, flushes its log, and notices when it stops.

It runs inside the user's process, so it never calls a device, and it changes no result or output.
"""
