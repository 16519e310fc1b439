"""What the test suites share. Each `pyproject.toml` puts this on pytest's path."""
