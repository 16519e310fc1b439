"""The message with which ranks that do not share memory compare their calls."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from paddle.distributed.communication.group import Group

from paddle_comm._errors import CommError

HEADER = np.dtype([("text", "S256"), ("number", "<u4"), ("created", "<u4"), ("in_thread", "<u8")])

# A text with this prefix is an error message.
FAULT_PREFIX = "!"


@dataclass
class _GroupUse:
    lock: threading.RLock = field(default_factory=threading.RLock)
    created: int = 0


_uses: defaultdict[tuple[int, ...], _GroupUse] = defaultdict(_GroupUse)


class Identity:
    """Tells a communicator's calls from those of others that use the same group of Paddle's.

    Attributes:
        lock: Hold it for a whole collective, so that no other thread's messages come in between.
    """

    def __init__(self, group: Group, *, is_shared: bool) -> None:
        self._use = _uses[group.id, *group.ranks] if is_shared else _GroupUse()
        self._use.created += 1
        self._number = self._use.created
        self.lock = self._use.lock

    def header(self, text: str) -> np.ndarray:
        """Return the bytes of a header."""
        in_thread = threading.current_thread() is not threading.main_thread()
        fields = text.encode(errors="replace"), self._number, self._use.created, in_thread
        return np.array([fields], HEADER).view(np.uint8)


def read_texts(rows: np.ndarray, ranks: Sequence[int]) -> list[str]:
    """Return the text of each rank's header. Raise for a fault, or for two communicators' calls."""
    headers = np.ascontiguousarray(rows).view(HEADER).ravel()
    texts = [text.decode(errors="replace") for text in headers["text"]]
    for text in texts:
        if text.startswith(FAULT_PREFIX):
            raise CommError(text.removeprefix(FAULT_PREFIX))

    # A rank may have created a communicator that the others did not, which shifts its numbers.
    if len(set(headers["created"])) > 1 and not headers["in_thread"].any():
        return texts
    numbers = headers["number"]
    for rank, number in zip(ranks, numbers, strict=True):
        if number != numbers[0]:
            raise CommError(
                f"the ranks disagree: rank {ranks[0]} called its communicator {numbers[0]}, and "
                f"rank {rank} its communicator {number}. These share a group of Paddle's, so every "
                "rank must create and call them in one order. Give each thread its own group."
            )
    return texts
