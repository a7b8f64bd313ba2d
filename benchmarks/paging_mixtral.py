"""All of Mixtral 8x7B in `q4`, with random weights, on a machine that cannot hold it.

It writes 27 GB to the disk cache's folder, which go with the process. It needs Linux.
"""

import argparse
from pathlib import Path

from shapes import SHAPES
from tables import header, row

from moekit import disk_cache
from moekit.bench.cases import Case, limit, timed
from moekit.bench.limits import measure_disk, measure_limits
from moekit.bench.random_model import random_llm
from moekit.engine.wishes import Wishes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", help="by default, what the machine has")
    wishes = Wishes("q4", "cpu", memory=parser.parse_args().memory)
    llm = random_llm(SHAPES["mixtral"], wishes)
    placement, open_files = llm.engine.runner.placement, Path("/proc/self/fd").iterdir()
    file = next(path for path in open_files if path.resolve().parent == disk_cache.folder())
    header(str(placement), "Case", "Tokens a second", "Hits", "Disk", "Memory", "Of the limit")
    for case, repeats in ((Case(512, 0), 1), (Case(decoded=32), 3)):
        before = measure_disk(file)
        rate, missed = timed(llm, case, repeats)
        disk = (before + measure_disk(file)) / 2
        limits = measure_limits(placement.threads)._replace(paged_bytes_per_second=disk)
        speeds = (f"{speed / 1e9:.1f} GB/s" for speed in (disk, limits.bytes_per_second))
        share = rate / limit(placement, case, limits, missed)
        row(case.name, f"{rate:.2f}", f"{1 - missed:.0%}", *speeds, f"{share:.0%}")
    print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0], "KiB at most")


if __name__ == "__main__":
    main()
