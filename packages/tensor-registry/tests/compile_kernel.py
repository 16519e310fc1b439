"""Compiles the Triton kernel for each architecture that is named, such as 90. It needs no GPU."""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tensor_registry._checksum import triton_kernel

SIGNATURE = {"words": "*i32", "out": "*i32", "count": "i32", "width": "i32", "LANES": "constexpr"}

if __name__ == "__main__":
    source = ASTSource(triton_kernel.fold, SIGNATURE, {"LANES": triton_kernel.LANES})
    for architecture in sys.argv[1:]:
        target = GPUTarget("cuda", int(architecture), 32)
        kernel = triton.compile(source, target, {"enable_fp_fusion": False})
        assert f".target sm_{architecture}" in kernel.asm["ptx"]
        print(f"{kernel.name} for sm_{architecture}: {len(kernel.asm['cubin']):,} bytes")
