"""Times the all-reduce on two ranks, beside gloo."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import RenderableType

from paddle_comm._cli import shell
from paddle_comm._trial.ranks import run_ranks

SIZES = (4 << 10, 64 << 10, 1 << 20, 16 << 20)


def run(announce: Callable[[str], None]) -> dict[str, Any]:
    announce("Timing all-reduces on two ranks")
    result: dict[str, Any] = run_ranks(2, beside_gloo, SIZES)[0]
    return result


def beside_gloo(sizes: Sequence[int]) -> dict[str, Any]:
    from paddle_comm._trial.timing import compare_with_gloo  # loads Paddle

    return compare_with_gloo(sizes)


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    yield shell.table(
        f"float32 all-reduce on {result['ranks']} ranks, through {result['path']}",
        [">KiB", ">paddle-comm us", ">gloo us", ">speed-up", ">memcpy us", "same sum"],
        (
            [
                f"{row['bytes'] >> 10:,}",
                f"{row['paddle_comm_us']:,.2f}",
                f"{row['gloo_us']:,.0f}",
                f"{row['gloo_us'] / row['paddle_comm_us']:,.0f}x",
                f"{row['memcpy_us']:,.2f}",
                "yes" if row["agrees"] else "NO",
            ]
            for row in result["sizes"]
        ),
    )
