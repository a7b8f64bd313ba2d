"""Run all of Mixtral 8x7B in `q4` with expert offload, on a machine that cannot hold it.

It writes 27 GB of random weights to the disk cache's folder, and they are deleted when the process
ends. It needs Linux.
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
    parser.add_argument("--memory", help="the memory budget; by default, what the machine has")
    args = parser.parse_args()
    llm = build_random_llm(SHAPES["mixtral"], EngineArgs("q4", "cpu", memory=args.memory))
    plan = llm.engine.runner.memory_plan
    # The file of weights has no name, so it is found among this process's open files.
    open_files = Path("/proc/self/fd").iterdir()
    file = next(path for path in open_files if path.resolve().parent == disk_cache.get_cache_dir())
    header(str(plan), "Case", "Tokens a second", "Hits", "Disk", "Memory", "Of the roofline")
    for case, repeats in ((BenchmarkCase(512, 0), 1), (BenchmarkCase(output_len=32), 3)):
        bandwidth_before = measure_disk_bandwidth(file)
        rate, miss_rate = measure_throughput(llm, case, repeats)
        disk_bandwidth = (bandwidth_before + measure_disk_bandwidth(file)) / 2
        roofline = measure_cpu_roofline(plan.backend.num_threads)
        roofline = roofline._replace(paged_bytes_per_second=disk_bandwidth)
        row(
            case.name,
            f"{rate:.2f}",
            f"{1 - miss_rate:.0%}",
            f"{disk_bandwidth / 1e9:.1f} GB/s",
            f"{roofline.bytes_per_second / 1e9:.1f} GB/s",
            f"{rate / estimate_max_throughput(plan, case, roofline, miss_rate):.0%}",
        )
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(f"Peak memory: {peak_kib} KiB")


if __name__ == "__main__":
    main()
