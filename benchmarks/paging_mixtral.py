"""All of Mixtral 8x7B in `q4`, with random weights, on a machine that cannot hold it.

It writes 27 GB to the disk cache's folder, which go with the process. It needs Linux.
"""

import argparse
from pathlib import Path

from shapes import SHAPES
from tables import header, row

from moekit.bench.cases import BenchmarkCase, estimate_max_throughput, measure_throughput
from moekit.bench.random_model import build_random_llm
from moekit.bench.roofline import measure_cpu_roofline, measure_disk_bandwidth
from moekit.engine.args import EngineArgs
from moekit.utils import disk_cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", help="by default, what the machine has")
    wishes = EngineArgs("q4", "cpu", memory=parser.parse_args().memory)
    llm = build_random_llm(SHAPES["mixtral"], wishes)
    placement, open_files = llm.engine.runner.memory_plan, Path("/proc/self/fd").iterdir()
    file = next(path for path in open_files if path.resolve().parent == disk_cache.get_cache_dir())
    header(str(placement), "Case", "Tokens a second", "Hits", "Disk", "Memory", "Of the limit")
    for case, repeats in ((BenchmarkCase(512, 0), 1), (BenchmarkCase(output_len=32), 3)):
        before = measure_disk_bandwidth(file)
        rate, missed = measure_throughput(llm, case, repeats)
        disk = (before + measure_disk_bandwidth(file)) / 2
        limits = measure_cpu_roofline(placement.num_threads)._replace(paged_bytes_per_second=disk)
        speeds = (f"{speed / 1e9:.1f} GB/s" for speed in (disk, limits.bytes_per_second))
        share = rate / estimate_max_throughput(placement, case, limits, missed)
        row(case.name, f"{rate:.2f}", f"{1 - missed:.0%}", *speeds, f"{share:.0%}")
    print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0], "KiB at most")


if __name__ == "__main__":
    main()
