"""Presents a report as text, as an offline HTML page and as a trace for Perfetto."""
