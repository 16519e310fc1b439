import subprocess
import sys

# Each would add milliseconds to an import that every timed process pays for.
HEAVY = {"torch", "paddle", "numpy", "rich", "typer", "json", "pathlib", "dataclasses", "platform"}


def test_importing_and_the_blocking_timer_load_nothing_heavy():
    program = """
import sys
before = set(sys.modules)
import step_timer
assert step_timer.StepTimer(enabled=True).now() is not None
print(*set(sys.modules) - before)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "step_timer" in loaded
    assert not HEAVY.intersection(loaded)
