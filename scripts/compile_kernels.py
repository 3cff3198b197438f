"""Compiles the CUDA kernels with NVRTC, into a C++ file with a cubin for each architecture."""

import argparse
import ctypes
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent.parent / "src"
PROGRAM = b'#include "ops/cuda/kernels/ptx.cuh"\n#include "ops/cuda/kernels/all.cu"\n'
# A cubin also runs on the later minor versions. 8.9 has its own for the fp8 conversions.
ARCHITECTURES = (80, 89, 90, 100, 120)
USAGE = re.compile(r"Function properties for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill")


def version_of(nvrtc: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def compile_for(nvrtc: ctypes.CDLL, architecture: int) -> tuple[bytes, str]:
    """The cubin, which is empty after an error, and the compiler's log."""
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), PROGRAM, b"kernels", 0, None, None)
    options = [f"--gpu-architecture=sm_{architecture}", "--std=c++20", f"-I{SOURCES}"]
    # A result from NVRTC's cache would come without the report of spills.
    options += ["--ptxas-options=-v", *(["--no-cache"] if version_of(nvrtc) >= (12, 9) else [])]
    encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    failed = nvrtc.nvrtcCompileProgram(program, len(options), encoded) != 0

    def read(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return content.raw

    return b"" if failed else read("CUBIN"), read("ProgramLog").decode().rstrip("\0")


def problems_in(log: str) -> list[str]:
    usage = USAGE.findall(log)
    if not usage or "warning" in log:
        return [log]
    return [
        f"{kernel} spills {spilled} bytes of registers, and has {stack} bytes in local memory"
        for kernel, stack, spilled in usage
        if int(stack) or int(spilled)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nvrtc", type=Path, help="the library")
    parser.add_argument("output", type=Path)
    parser.add_argument("--werror", action="store_true", help="fail on a warning or a spill")
    arguments = parser.parse_args()
    # NVRTC looks for this by name, and a wheel's folder is on no search path.
    for builtins in arguments.nvrtc.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc = ctypes.CDLL(str(arguments.nvrtc))
    architectures = ARCHITECTURES if version_of(nvrtc) >= (12, 8) else ()
    if not architectures:
        print("The fused kernels need CUDA 12.8 or later, and are left out", file=sys.stderr)
    with ThreadPoolExecutor(2) as pool:
        compiled = list(pool.map(lambda each: compile_for(nvrtc, each), architectures))

    lines = ['#include "device/cuda/cubins.hpp"', "namespace actorpp::cuda {"]
    entries = []
    for architecture, (cubin, log) in zip(architectures, compiled, strict=True):
        problems = problems_in(log)
        for problem in problems:
            print(f"sm_{architecture}: {problem}", file=sys.stderr)
        if not cubin or (problems and arguments.werror):
            sys.exit(1)
        escaped = "".join(f"\\{byte:o}" for byte in cubin)
        lines.append(f'alignas(64) const char sm_{architecture}[] = "{escaped}";')
        entries.append(f"{{{architecture}, sm_{architecture}}}")
    lines.append(f"std::vector<Cubin> cubins() {{ return {{{', '.join(entries)}}}; }}\n}}\n")
    arguments.output.write_text("\n".join(lines))


if __name__ == "__main__":
    main()
