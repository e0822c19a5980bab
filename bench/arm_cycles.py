"""Models the cycles of linear's 4-bit inner loops on Arm, beside those of ExecuTorch's wheel.

Run it after `make arm`. It also needs Debian's clang-19 and llvm-19. The figures come from
llvm-mca, with every load in L1: they are no timings.
"""

import argparse
import json
import re
import shlex
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

BUILD = Path(__file__).resolve().parents[1] / "build"
WHEEL_LIBRARY = "libexecutorch_backend_xnnpack.so"
MULTIPLY_ADDS = {"sdot": 16, "smmla": 32}
# Each core, and whether it has i8mm. The Neoverse N1 is the A76's design, and has a truer model.
CORES = {"cortex-a76": False, "neoverse-n1": False, "cortex-x2": True, "neoverse-v2": True}


class Kernel(NamedTuple):
    title: str
    isa: str
    source: str
    function: str


DECODE = Kernel("Decode, dotprod", "neon", "int8_token", "multiply_token<4, .*PlainScales,")
PREFILL = Kernel("Prefill, dotprod", "neon", "int8_panel", "panel_kernel<.*, 8, 4, false>")
PREFILL_I8MM = PREFILL._replace(title="Prefill, i8mm", isa="i8mm")


class Instruction(NamedTuple):
    name: str
    operands: str
    target: int | None  # Of a branch.


Code = dict[int, Instruction]
Loop = list[Instruction]


def disassemble(path: Path) -> str:
    command = ["aarch64-linux-gnu-objdump", "-dC", "--no-show-raw-insn", str(path)]
    return subprocess.check_output(command, text=True)


def parse(text: str) -> Code:
    code = {}
    for address, name, rest in re.findall(r"^ +([0-9a-f]+):\s+(\S+)([^</\n]*)", text, re.M):
        operands, target = rest.strip(), None
        if re.fullmatch(r"b|b\.\w+|[ct]bn?z|adrp", name):
            operands, _, last = operands.rpartition(" ")
            operands, target = f"{operands} label", None if name == "adrp" else int(last, 16)
        code[int(address, 16)] = Instruction(name, operands, target)
    return code


def multiply_adds(loop: Loop) -> int:
    return sum(MULTIPLY_ADDS.get(it.name, 0) for it in loop)


def compile_kernel(kernel: Kernel, clang: str | None) -> Code:
    """With the command of `make arm`, or with its flags under Clang."""
    ending = f"opkiln_ops_{kernel.isa}.dir/src/quant/cpu/{kernel.source}_simd.cpp.o"
    entries = json.loads((BUILD / "arm/compile_commands.json").read_text())
    command = shlex.split(next(it["command"] for it in entries if ending in it["command"]))
    if clang is not None:
        flags = [it for it in command[1:] if it != "-fno-schedule-insns"]
        command = [clang, "--target=aarch64-linux-gnu", *flags]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernel.o")
        command[command.index("-o") + 1] = str(output)
        subprocess.run(command, cwd=BUILD / "arm", check=True)
        functions = disassemble(output).split("\n\n")
    return parse(next(it for it in functions if re.match(f".*{kernel.function}", it.strip())))


def ways_round(code: Code, path: list[int]) -> Iterator[Loop]:
    """Every way from the end of `path` back to its start."""
    while path[-1] in code:
        last = code[path[-1]]
        if last.target == path[0]:
            yield [code[it] for it in path]
        elif last.target is not None and last.target not in path:
            yield from ways_round(code, [*path, last.target])
        following = path[-1] + 4
        if last.name in ("b", "ret"):
            return
        if following == path[0]:
            yield [code[it] for it in path]
        if following in path:
            return
        path = [*path, following]


def our_loop(code: Code) -> Loop:
    """The way round with all of its streams, and with no offsets."""
    start = next(address for address, it in code.items() if it.name in MULTIPLY_ADDS)
    return max(ways_round(code, [start]), key=lambda loop: (multiply_adds(loop), -len(loop)))


def wheel_loops() -> dict[Kernel, list[Loop]]:
    """The library is stripped, so its loops for 4 bits in groups are known by what they hold."""
    code = parse(disassemble(next((BUILD / "arm-wheel").rglob(WHEEL_LIBRARY))))
    loops: dict[Kernel, list[Loop]] = {DECODE: [], PREFILL: [], PREFILL_I8MM: []}
    for end, branch in code.items():
        if branch.target is None or not 0 < end - branch.target < 4096:
            continue
        # Straight through, so a loop inside runs once: a group of 32.
        loop = [code[it] for it in range(branch.target, end + 4, 4) if it in code]
        count = Counter(it.name for it in loop)
        scales_groups = count["scvtf"] and count["fmla"] and count["shll"] + count["fcvtl"]
        if not (multiply_adds(loop) and count["shl"] and scales_groups) or count["fmin"]:
            continue
        # For one token, each shift of the nibbles feeds two dot products.
        is_decode = count["sdot"] == 2 * count["shl"]
        loops[PREFILL_I8MM if count["smmla"] else DECODE if is_decode else PREFILL].append(loop)
    return loops


def model(loop: Loop, core: str, mca: str) -> tuple[float, str]:
    """Cycles for 1024 multiply-adds, and the core whose scheduling model LLVM used."""
    iterations = 300
    report = subprocess.check_output(
        [mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={iterations}"],
        input="label:\n" + "".join(f"{it.name} {it.operands}\n" for it in loop),
        text=True,
    )
    cycles = int(re.findall(r"Total Cycles: +(\d+)", report)[0])
    return 1024 * cycles / iterations / multiply_adds(loop), re.findall(r"(\w+)Unit", report)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang", default="clang++-19")
    parser.add_argument("--mca", default="llvm-mca-19")
    options = parser.parse_args()
    print("Modelled cycles for 1024 multiply-adds, and their ratio to the wheel's best loop\n")
    print("| Loop | Core | LLVM's model | Wheel | GCC | Clang |\n|---|---|---|--:|--:|--:|")
    for kernel, peers in wheel_loops().items():
        ours = [our_loop(compile_kernel(kernel, clang)) for clang in (None, options.clang)]
        for core, has_i8mm in CORES.items():
            if kernel.isa == "i8mm" and not has_i8mm:
                continue
            best, name = min(model(loop, core, options.mca) for loop in peers)
            cycles = [model(loop, core, options.mca)[0] for loop in ours]
            cells = " | ".join(f"{it:.1f} ({it / best:.2f})" for it in cycles)
            print(f"| {kernel.title} | {core} | {name} | {best:.1f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
