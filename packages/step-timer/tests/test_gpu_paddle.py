import pytest

from .support.accelerators import OnOneGpu, OnSimulatedGpus, OnTwoGpus
from .support.gpus import PaddleGpus, SimulatedPaddleGpus


@pytest.mark.gpus(1)
@pytest.mark.hardware
class TestOnARealGpu(OnOneGpu):
    gpus = PaddleGpus


class TestOnSimulatedGpus(OnOneGpu, OnTwoGpus, OnSimulatedGpus):
    gpus = SimulatedPaddleGpus
