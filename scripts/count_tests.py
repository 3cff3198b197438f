"""Prints one total for Meson's test log and pytest's XML report."""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

DOCTEST_TOTALS = re.compile(r"test cases: *\d+ \| *(\d+) passed \| *(\d+) failed")


def count_meson(log: Path) -> Counter[str]:
    """A doctest program counts by its cases, and any other program once."""
    counts: Counter[str] = Counter()
    for test in map(json.loads, log.read_text().splitlines()):
        totals = DOCTEST_TOTALS.search(test.get("stdout", ""))
        passed, failed = map(int, totals.groups()) if totals else (int(test["result"] == "OK"), 0)
        # A crash or a timeout can come before any case is reported as failed.
        failed = max(failed, int(test["is_fail"]))
        counts.update(passed=passed, failed=failed, skipped=int(test["result"] == "SKIP"))
    return counts


def count_pytest(report: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            counts["failed"] += 1
        else:
            counts["skipped" if "skipped" in tags else "passed"] += 1
    return counts


if __name__ == "__main__":
    total = count_meson(Path(sys.argv[1])) + count_pytest(Path(sys.argv[2]))
    skipped = f", {total['skipped']} skipped" if total["skipped"] else ""
    print(f"{total['passed']} passed, {total['failed']} failed{skipped}")
