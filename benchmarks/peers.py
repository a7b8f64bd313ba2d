"""Times llama.cpp and ik_llama.cpp with their own benchmark tools."""

import json
import subprocess
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path

from moekit.bench.cases import BenchmarkCase


class Peer(ABC):
    """Another engine. It tries every setting the first time it runs a case, and keeps the best."""

    name: str
    settings: tuple[list[str], ...]
    batched_settings: tuple[list[str], ...]

    def __init__(self, binaries: Path, num_threads: int) -> None:
        self._binaries = binaries.absolute()
        self._num_threads = num_threads
        self._best_settings: dict[tuple[Path, BenchmarkCase], list[str]] = {}

    def tokens_per_second(self, file: Path, case: BenchmarkCase) -> float:
        measure = self._run_batched if case.batch_size > 1 else self._run_single
        candidates = self.batched_settings if case.batch_size > 1 else self.settings
        if (file, case) in self._best_settings:
            candidates = (self._best_settings[file, case],)
        rate, best = max((measure(file, case, setting), setting) for setting in candidates)
        self._best_settings[file, case] = best
        return rate

    @abstractmethod
    def decode_arguments(self, case: BenchmarkCase) -> list[object]:
        """Return the arguments with which `llama-bench` decodes after the case's prompt."""

    def _run_single(self, file: Path, case: BenchmarkCase, setting: list[str]) -> float:
        work = self.decode_arguments(case) if case.output_len else ["-p", case.input_len, "-n", 0]
        output = self._run("llama-bench", file, *work, *setting, "-r", 1, "-o", "json")
        return json.loads(output[output.index("[\n") :])[-1]["avg_ts"]

    def _run_batched(self, file: Path, case: BenchmarkCase, setting: list[str]) -> float:
        # The batch runs twice, and the second run is reported.
        batch_sizes = f"{case.batch_size},{case.batch_size}"
        work = ["-npp", case.input_len, "-ntg", case.output_len, "-npl", batch_sizes]
        output = self._run("llama-batched-bench", file, "-c", 4096, *work, *setting)
        last_row = [line for line in output.splitlines() if line.startswith("|")][-1]
        return float(last_row.split("|")[8])

    def _run(self, tool: str, file: Path, *arguments: object) -> str:
        command = [self._binaries / tool, "-m", file.absolute(), "-t", self._num_threads]
        command += arguments
        with tempfile.TemporaryDirectory() as folder:  # Some of the tools write a log there.
            result = subprocess.run(
                list(map(str, command)), capture_output=True, text=True, check=True, cwd=folder
            )
        return result.stdout if "|" in result.stdout or "[" in result.stdout else result.stderr


class LlamaCpp(Peer):
    name = "llama.cpp"
    settings = ["-fa", "on"], ["-fa", "off"], ["-fa", "on", "--repack", "0"]
    batched_settings = ["-fa", "on"], ["-fa", "off"], ["-fa", "on", "--no-repack"]

    def decode_arguments(self, case: BenchmarkCase) -> list[object]:
        return ["-p", 0, "-n", case.output_len, "-d", case.input_len]


class IkLlamaCpp(Peer):
    name = "ik_llama.cpp"
    settings = ["-rtr", "0"], ["-rtr", "1"]
    batched_settings = [], ["-rtr"]

    def decode_arguments(self, case: BenchmarkCase) -> list[object]:
        return ["-p", 0, "-n", 0, "-gp", f"{case.input_len},{case.output_len}"]
