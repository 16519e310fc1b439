"""`enable` puts this folder on PYTHONPATH, so that ranks and commands get the GPUs too."""

from toolkit_testing import simulated_gpu

simulated_gpu.enable()
