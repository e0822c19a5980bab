"""Fails if JUnit reports hold a skipped test that should have run on this host."""

import argparse
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree


def skips_in(report: Path) -> Iterator[tuple[str, str]]:
    """Each skipped test's name, and the text that holds its reason."""
    for case in ElementTree.parse(report).iter("testcase"):
        if (skipped := case.find("skipped")) is not None:
            # pytest gives the reason in the element, and CTest in the test's output.
            texts = (skipped.get("message"), skipped.text, case.findtext("system-out"))
            yield f"{case.get('classname')} {case.get('name')}", "\n".join(filter(None, texts))


def host_flags() -> set[str]:
    found = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return set(found[1].split()) if found else set()


def is_expected(reason: str, flags: set[str], rules: dict[str, Any]) -> bool:
    if lacking := re.search(r"this processor lacks ([\w-]+)", reason):
        return not flags.issuperset(rules["processor_flags"].get(lacking[1], []))
    return any(
        re.search(rule["pattern"], reason)
        and not ("unless_file" in rule and Path(rule["unless_file"]).exists())
        for rule in rules["reasons"]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", type=Path)
    parser.add_argument("reports", type=Path, nargs="+")
    options = parser.parse_args()
    rules = tomllib.loads(options.rules.read_text())
    expected = unexpected = 0
    for report in options.reports:
        flags = set(rules["emulated"].get(report.stem, host_flags()))
        for name, reason in skips_in(report):
            if is_expected(reason, flags, rules):
                expected += 1
            else:
                unexpected += 1
                print(f"{report.name}: {name} was skipped: {reason}", file=sys.stderr)
    print(f"{expected} skips were expected, and {unexpected} were not, by {options.rules}")
    return 1 if unexpected else 0


if __name__ == "__main__":
    sys.exit(main())
