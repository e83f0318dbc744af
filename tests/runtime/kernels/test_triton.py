import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton", reason="Triton is only built for Linux")


def test_the_kernels_equal_the_reference_in_the_interpreter():
    # Triton reads the switch when it is imported, so this takes a process of its own.
    script, environment = Path(__file__).with_name("checks.py"), {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.stdout == "equal", result.stderr


def build(kernel, pointers, constants):
    from triton.backends.compiler import GPUTarget

    kinds = {p.name: "constexpr" if p.is_constexpr else pointers.get(p.name, p.annotation_type) for p in kernel.params}
    source = triton.compiler.ASTSource(kernel, kinds, constants)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"enable_fp_fusion": True}).asm


@pytest.mark.parametrize(("dtype", "plain"), [("*fp32", False), ("*bf16", True)])
def test_the_loss_builds_for_an_h100(dtype, plain):
    from offrl.runtime.kernels.triton_kernels import quantile_huber_kernel

    pointers = {"quantiles": dtype, "targets": dtype, "taus": "*fp32", "loss": "*fp32", "gradient": "*fp32"}
    built = build(quantile_huber_kernel, pointers, {"N": 200, "M": 51, "PLAIN": plain, "BLOCK": 256})
    assert built["cubin"] and ".target sm_90" in built["ptx"]


def test_the_optimiser_builds_for_an_h100():
    from offrl.runtime.kernels.triton_kernels import ADAM_BLOCK, adam_kernel

    pointers = {"state": "*fp32", "gradient": "*fp32", "count": "*i64", "settings": "*fp64"}
    built = build(adam_kernel, pointers, {"BLOCK": ADAM_BLOCK})
    assert built["cubin"] and ".target sm_90" in built["ptx"]
