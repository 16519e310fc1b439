"""From logs to a report. Only this part needs NumPy."""
