"""A report as text, as a page and as a trace."""
