"""Rewrites the support matrix in the docs, by running `torch-optim-patch check` for each row."""

import re
from pathlib import Path

from torch_optim_patch._cli import check, options
from torch_optim_patch._trial.optimizers import OptimizerSpec

PAGE = Path(__file__).parents[3] / "docs" / "torch-optim-patch-support.md"
UNEVEN = options.parse_shapes(options.SHAPES)
MATRICES = [shape for shape in UNEVEN if len(shape) == 2]
OFF_GRID = [*UNEVEN, (66, 384)]

# The optimizer, its arguments, and the shapes.
ROWS = [
    ("torch.optim:AdamW", {}, UNEVEN),
    ("torch.optim:Adafactor", {}, UNEVEN),
    ("torch.optim:Muon", {}, MATRICES),
    ("prodigyopt:Prodigy", {"lr": 1.0, "d0": 1e-3}, UNEVEN),
    ("schedulefree:AdamWScheduleFree", {}, UNEVEN),
    ("flashoptim:FlashAdamW", {}, UNEVEN),
    ("flashoptim:FlashSGD", {"momentum": 0.9}, UNEVEN),
    ("torchao.optim:AdamW8bit", {}, OFF_GRID),
    ("torchao.optim:AdamWFp8", {}, OFF_GRID),
    ("torchao.optim:AdamW4bit", {}, [*OFF_GRID, (128, 33)]),
    ("bitsandbytes.optim:AdamW8bit", {}, UNEVEN),
]


def rows():
    for name, arguments, shapes in ROWS:
        spec = OptimizerSpec(name, {"lr": 0.01, **arguments})
        dtype = "bfloat16" if name.startswith("flashoptim") else "float32"
        for sizes in (2, 3), (3, 2):
            result = check.run(spec, shapes, dtype, sizes, lambda _: None)
            before, after = (
                map(check.format_cell, result[side].values()) for side in ("unpatched", "patched")
            )
            cells = [f"`{name}`", "{} to {}".format(*sizes), " / ".join(before), *after]
            print(*cells, sep="  ", flush=True)
            yield f"| {' | '.join(cells)} |\n"


if __name__ == "__main__":
    table = "".join(rows())
    PAGE.write_text(
        re.sub(r"(?m)(?<=\|---\|\n)(\|.*\n)*", lambda _: table, PAGE.read_text(), count=1)
    )
