"""Turns logs into a report. NumPy is used only here and in the views above.

`logs` reads one log, and `timeline` decodes it, with `classify` for the facts of automatic timing.
`job` aggregates the ranks by step. `summary` then builds the report, with what `findings` finds.
"""
