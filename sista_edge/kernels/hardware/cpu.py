"""CPU features that determine the fastest precision and convolution."""

from functools import cache
from pathlib import Path


@cache
def _read_cpuinfo_tokens() -> frozenset[str]:
    return frozenset(Path("/proc/cpuinfo").read_text().split())


def has_bf16() -> bool:
    """True on AMD since Zen 4 and Xeon since Cooper Lake. Elsewhere oneDNN emulates bfloat16, slowly."""
    return "avx512_bf16" in _read_cpuinfo_tokens()


def has_slow_matmul() -> bool:
    """True on AMD with AVX-512, which oneDNN's convolutions use while MKL's float32 matmul uses AVX2."""
    return {"AuthenticAMD", "avx512f"} <= _read_cpuinfo_tokens()
