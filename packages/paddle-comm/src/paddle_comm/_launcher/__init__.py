"""Runs an unedited program on several local ranks, for `paddle-comm run`.

The command's process forks a supervisor (`launch`), which starts the ranks and outlives the command
if that is killed (`supervisor`). Each rank is a plain `python PROGRAM`, in which
boot/sitecustomize.py starts `rank`.
"""
