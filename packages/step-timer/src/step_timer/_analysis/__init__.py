"""Turns logs into a report. NumPy is used only here and in the views above.

`logs` reads a folder, `timeline` decodes one rank, and `job` aggregates the ranks by step.
`summary` then builds the report, with what `findings` finds.
"""
