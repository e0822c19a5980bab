"""Counts the instructions of linear's inner loops in the disassembly of `make arm`'s build."""

import re
import subprocess
from pathlib import Path

OBJECT = "build/arm/CMakeFiles/opkiln_ops_{}.dir/src/quant/cpu/{}_simd.cpp.o"
MULTIPLY_ADDS = {"sdot": 16, "smmla": 32}
LOOPS = [
    *(
        (f"Decode, {bits} bits", "neon", "int8_token", f"multiply_token<{bits}, .*PlainScales,")
        for bits in range(1, 9)
    ),
    ("Prefill, dotprod", "neon", "int8_panel", "panel_kernel<.*, 8, 4, false>"),
    ("Prefill, i8mm", "i8mm", "int8_panel", "panel_kernel<.*, 8, 4, false>"),
]


def instructions(isa: str, source: str, function: str) -> dict[int, tuple[str, str]]:
    path = Path(__file__).resolve().parents[1] / OBJECT.format(isa, source)
    command = ["aarch64-linux-gnu-objdump", "-dC", "--no-show-raw-insn", path]
    functions = subprocess.check_output(command, text=True).split("\n\n")
    text = next(it for it in functions if re.search(function, it.strip().partition("\n")[0]))
    lines = re.findall(r"^ +([0-9a-f]+):\s+(\S+)(.*)$", text, re.MULTILINE)
    return {int(address, 16): (name, operands) for address, name, operands in lines}


def shortest_loop(code: dict[int, tuple[str, str]]) -> list[str]:
    """The shortest way round, through the first dot product, is that of weights with no offsets."""
    start = next(address for address, (name, _) in code.items() if name in MULTIPLY_ADDS)
    paths, seen = [[start]], set()
    for path in paths:
        name, operands = code[path[-1]]
        following = [] if name in ("b", "ret") else [path[-1] + 4]
        if re.fullmatch(r"b|b\.\w+|[ct]bn?z", name):
            following.append(int(operands.partition(" <")[0].split()[-1], 16))
        if start in following:
            return [code[address][0] for address in path]
        paths += [[*path, it] for it in following if it in code and it not in seen]
        seen.update(following)
    raise ValueError("the function has no loop")


def main() -> None:
    for title, isa, source, function in LOOPS:
        loop = shortest_loop(instructions(isa, source, function))
        products = sum(MULTIPLY_ADDS.get(name, 0) for name in loop)
        print(f"{title:18} {len(loop):4} instructions, {len(loop) / products:.3f} a multiply-add")


if __name__ == "__main__":
    main()
