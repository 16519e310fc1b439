"""A training step on a GPU: untimed, under the recorder, and under the blocking timer."""

import time
from importlib import import_module
from importlib.util import find_spec
from statistics import median

from step_timer import Recorder, StepTimer

LAYERS, STEPS = 8, 50


def in_torch(torch, width, device):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYERS))).to(device)
    optimizer = torch.optim.SGD(model.parameters())
    return model, optimizer, optimizer.zero_grad, lambda: torch.randn(width, width, device=device)


def in_paddle(paddle, width, device):
    paddle.set_device("gpu" if device == "cuda" else device)
    model = paddle.nn.Sequential(*(paddle.nn.Linear(width, width) for _ in range(LAYERS)))
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    return model, optimizer, optimizer.clear_grad, lambda: paddle.randn([width, width])


def milliseconds(training, mark, end_step):
    model, optimizer, clear, fetch = training
    StepTimer(enabled=True).now()  # waits for the device
    start = time.perf_counter()
    for _ in range(STEPS):
        batch = fetch()
        mark("fetch")
        loss = model(batch).mean()
        mark("fwd")
        loss.backward()
        mark("bwd")
        optimizer.step()
        clear()
        mark("opt")
        end_step()
    return (StepTimer(enabled=True).now() - start) / STEPS * 1e3


def main(name, device, widths=(256, 1024, 4096)):
    build = {"torch": in_torch, "paddle": in_paddle}[name]
    print(f"{name + ', ms a step':20}{'untimed':>10}{'Recorder':>10}{'StepTimer':>10}")
    for width in widths:
        training, timer = build(import_module(name), width, device), StepTimer(enabled=True)
        with Recorder() as recorder:
            ways = [(len, int), (recorder.mark, recorder.step), (timer.mark, timer.now)]
            samples = [[milliseconds(training, *way) for way in ways] for _ in range(7)]
        medians = (median(column) for column in zip(*samples, strict=True))
        print(f"{f'width {width}':20}", *(f"{ms:10.3f}" for ms in medians), sep="")


if __name__ == "__main__":
    # The frameworks' GPU builds cannot share an environment.
    name = "torch" if find_spec("torch") else "paddle"
    framework = import_module(name)
    if (framework.cuda if name == "torch" else framework.device.cuda).device_count():
        main(name, "cuda")
    else:
        print("There is no GPU, so nothing was measured.")
