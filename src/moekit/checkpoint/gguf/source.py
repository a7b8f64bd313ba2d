"""A GGUF file, whole or in parts, which the rest of moekit sees as an ordinary folder."""

import json
import re
import shutil
import tempfile
import weakref
from pathlib import Path

from moekit.checkpoint.config_reader import JsonDict
from moekit.checkpoint.gguf.header import REDOWNLOAD_HINT, read_gguf_header
from moekit.checkpoint.hub import HubSource
from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.tensor_info import STORED_FLOAT_DTYPES, TensorInfo
from moekit.errors import MoekitError
from moekit.utils import disk_cache

PART = re.compile(r"(?P<stem>.*?)(-\d{5}-of-(?P<count>\d{5}))?(\.gguf)?", re.IGNORECASE)
HEADER_BYTES = 2**25
"""More than any vocabulary takes."""


class GgufSource(CheckpointSource):
    """`folder` is temporary, and has the config and the tokenizer. `home` has the weights."""

    def __init__(self, name: str, home: CheckpointSource, file: str) -> None:
        super().__init__(name, Path(tempfile.mkdtemp(prefix="moekit-")))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self._home, self._parts = home, _parts(file)
        if missing := [part for part in self._parts if not home.has_file(part)]:
            raise MoekitError(f"{name} lacks its part {missing[0]}. {REDOWNLOAD_HINT}")
        self._paths = [home.folder / part for part in self._parts]
        summary = self._summary()
        for each, text in summary["files"].items():
            (self.folder / each).write_text(text, "utf-8")
        self.file_type: str = summary["file_type"]
        self._tensors = {
            tensor: TensorInfo(self._paths[part], offset, size, dtype, tuple(shape))
            for tensor, (part, offset, size, dtype, shape) in summary["tensors"].items()
        }

    @classmethod
    def find_in(cls, home: CheckpointSource, tag: str | None) -> "GgufSource | None":
        """The model whose file has this name or ends with this tag, or else the only one."""
        files = [f for f in home.list_files() if f.lower().endswith(".gguf") and "mmproj" not in f]
        stems = {_stem(file): file for file in files}
        ending = re.compile(rf"(^|[-./_]){re.escape(_stem(tag or ''))}$", re.IGNORECASE)
        matches = [stem for stem in stems if not tag or ending.search(stem)]
        if len(matches) == 1:
            return cls(home.name, home, stems[matches[0]])
        if not stems and not tag:
            return None
        if not stems:
            raise MoekitError(f"{home.name} has no GGUF files. Leave out :{tag}.")
        tags = {re.split(r"[-./]", stem)[-1] for stem in stems}
        by_tag = isinstance(home, HubSource) and len(tags) == len(stems)
        names = sorted(tags) if by_tag else [stems[stem] for stem in matches or stems]
        how = f"{home.repo}:NAME" if isinstance(home, HubSource) else "its path"
        raise MoekitError(
            f"{home.name} matches {len(matches)} GGUF files. Give {how}, for one of: "
            f"{', '.join(names)}."
        )

    @property
    def short_name(self) -> str:
        return Path(_stem(self._parts[0])).name

    @property
    def name_and_revision(self) -> tuple[str, str | None]:
        if isinstance(self._home, HubSource):
            return f"{self._home.repo}:{self._parts[0]}", self._home.revision
        return str(self._paths[0]), None

    @property
    def has_weights(self) -> bool:
        return True

    @property
    def is_downloaded(self) -> bool:
        return all(map(Path.exists, self._paths))

    @property
    def is_quantized(self) -> bool:
        return any(stored.dtype not in STORED_FLOAT_DTYPES for stored in self._tensors.values())

    def weight_files(self) -> list[str]:
        return self._parts

    def download(self, files: list[str], announce: bool = False) -> None:
        if files == self._parts:
            self._home.download(files, announce)

    def read_tensor_infos(self) -> dict[str, TensorInfo]:
        return self._tensors

    def _summary(self) -> JsonDict:
        """Parsing a vocabulary takes seconds, so the result is kept."""
        if isinstance(self._home, HubSource) and not self.is_downloaded:
            starts = [self.folder / path.name for path in self._paths]
            for part, start in zip(self._parts, starts, strict=True):
                self._home.download_header(part, HEADER_BYTES, start)
            return read_gguf_header(starts, self.name)
        code = disk_cache.read_package_sources(
            "checkpoint/gguf/*.py", "checkpoint/families/*.py", "text/tokenizer_files.py"
        )
        label = disk_cache.build_entry_name(self.short_name, "header", self._paths[0].parent)
        path = disk_cache.get_or_create(
            label,
            disk_cache.hash_key(disk_cache.fingerprint_files(self._paths), code),
            make=lambda path: path.write_text(json.dumps(read_gguf_header(self._paths, self.name))),
        )
        return dict(json.loads(path.read_bytes()))


def _stem(file: str) -> str:
    match = PART.fullmatch(file)
    return match["stem"] if match else file


def _parts(file: str) -> list[str]:
    """Any part of a split model names them all."""
    if not (match := PART.fullmatch(file)) or not match["count"]:
        return [file]
    numbers, ending = range(1, int(match["count"]) + 1), file[match.end("count") :]
    return [f"{match['stem']}-{n:05}-of-{match['count']}{ending}" for n in numbers] or [file]
