import sys
from pathlib import Path

# The GPU tests also run where the package is not installed.
sys.path.append(str(Path(__file__).parents[1] / "src"))
