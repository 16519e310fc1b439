"""What to do about each kind of finding."""

from step_timer._events import names as phase

INPUT = (
    "Raise the loader's num_workers and prefetch_factor. If that is not enough, decode or tokenize "
    "ahead of time, or copy the data to a local disk."
)
INPUT_BURSTS = (
    "If the bursts start each epoch, set persistent_workers=True. Otherwise raise num_workers and "
    "prefetch_factor, so that a slow read is hidden."
)
PERIODIC_STALL = (
    "Look for what runs at that interval, such as logging, a metric or a sync with storage. Do it "
    "less often, or in a thread."
)
IRREGULAR_STALL = (
    "Look at those steps with --trace, and in the logs of the host and of its storage."
)
SLOW_DOWN = (
    "Look for something that grows with each step, such as a list of losses that keep their "
    "graphs, or a cache. If there is none, check the device's temperature and free memory."
)
UNEXPLAINED = (
    "That is where a hand-written loader, a copy to the device or logging would be. Name its parts "
    "with a Recorder's marks, or sample it with py-spy."
)
INTERRUPTIONS = {
    phase.CHECKPOINT: (
        "Save in the background (in torch, torch.distributed.checkpoint.async_save), or to a local "
        "disk and upload from there, or less often."
    ),
    phase.EVALUATION: (
        "Evaluate less often or on fewer batches, give its loader workers and larger batches, or "
        "evaluate checkpoints in another job."
    ),
    phase.GC: (
        "Call gc.freeze() once the model and the data are built. On several ranks, call "
        "gc.disable(), and gc.collect() on the same steps, so that they pause together."
    ),
    phase.COMPILE: (
        "Pad batches to a few shapes, or compile with dynamic ones, and pass changing numbers as "
        "tensors. In torch, TORCH_LOGS=recompiles names the cause."
    ),
}


def straggler(slow_phase: str) -> str:
    if slow_phase == phase.FETCH:
        return "Check its share of the data, its path to storage, and its loader's CPU cores."
    if slow_phase == phase.OTHER:
        return "Look for work that only this rank does, such as logging, and move it to a thread."
    return (
        "Check its device for throttling or another job (nvidia-smi -q -d PERFORMANCE), and "
        "whether its batches are larger. If the fault follows the host, replace the host."
    )
