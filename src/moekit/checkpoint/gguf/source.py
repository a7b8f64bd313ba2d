"""Presents a GGUF file, whole or split into parts, as an ordinary checkpoint folder."""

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

FILE_NAME = re.compile(r"(?P<stem>.*?)(-\d{5}-of-(?P<count>\d{5}))?(\.gguf)?", re.IGNORECASE)
"""Matches `model.gguf`, and a part of a split model such as `model-00001-of-00003.gguf`."""

MAX_HEADER_BYTES = 2**25
"""How much of a file on the hub is downloaded for its header. No vocabulary takes as much."""


class GgufSource(CheckpointSource):
    """A model whose weights are the GGUF `file` in `parent`, which is a folder or a repository.

    `folder` is temporary, and holds the config and tokenizer files that are built from the header.
    """

    def __init__(self, name: str, parent: CheckpointSource, file: str) -> None:
        super().__init__(name, Path(tempfile.mkdtemp(prefix="moekit-")))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self._parent = parent
        self._parts = _list_parts(file)
        if missing := [part for part in self._parts if not parent.has_file(part)]:
            raise MoekitError(f"{name} lacks its part {missing[0]}. {REDOWNLOAD_HINT}")
        self._paths = [parent.folder / part for part in self._parts]

        header = self._read_header()
        for file_name, text in header["files"].items():
            (self.folder / file_name).write_text(text, "utf-8")
        self.file_type: str = header["file_type"]
        self._tensor_infos = {
            tensor_name: TensorInfo(self._paths[file_index], offset, nbytes, dtype, tuple(shape))
            for tensor_name, (file_index, offset, nbytes, dtype, shape) in header["tensors"].items()
        }

    @classmethod
    def find_in(cls, parent: CheckpointSource, tag: str | None) -> "GgufSource | None":
        """Open the GGUF model whose name is or ends with `tag`, or with no tag the only one."""
        files_by_stem = {
            _get_stem(file): file
            for file in parent.list_files()
            if file.lower().endswith(".gguf") and "mmproj" not in file
        }
        if not files_by_stem and tag:
            raise MoekitError(f"{parent.name} has no GGUF files. Leave out :{tag}.")
        if not files_by_stem:
            return None
        suffix = re.compile(rf"(^|[-./_]){re.escape(_get_stem(tag or ''))}$", re.IGNORECASE)
        matches = [stem for stem in files_by_stem if not tag or suffix.search(stem)]
        if len(matches) == 1:
            return cls(parent.name, parent, files_by_stem[matches[0]])

        tags = {re.split(r"[-./]", stem)[-1] for stem in files_by_stem}
        if isinstance(parent, HubSource) and len(tags) == len(files_by_stem):
            choices = sorted(tags)
        else:
            choices = [files_by_stem[stem] for stem in matches or files_by_stem]
        form = f"{parent.repo}:NAME" if isinstance(parent, HubSource) else "its path"
        raise MoekitError(
            f"{parent.name} matches {len(matches)} GGUF files. Give {form}, for one of: "
            f"{', '.join(choices)}."
        )

    @property
    def short_name(self) -> str:
        return Path(_get_stem(self._parts[0])).name

    @property
    def name_and_revision(self) -> tuple[str, str | None]:
        if isinstance(self._parent, HubSource):
            return f"{self._parent.repo}:{self._parts[0]}", self._parent.revision
        return str(self._paths[0]), None

    @property
    def has_weights(self) -> bool:
        return True

    @property
    def is_downloaded(self) -> bool:
        return all(path.exists() for path in self._paths)

    @property
    def is_quantized(self) -> bool:
        return any(info.dtype not in STORED_FLOAT_DTYPES for info in self._tensor_infos.values())

    def get_weight_files(self) -> list[str]:
        return self._parts

    def download(self, files: list[str], announce: bool = False) -> None:
        if files == self._parts:
            self._parent.download(files, announce)

    def read_tensor_infos(self) -> dict[str, TensorInfo]:
        return self._tensor_infos

    def _read_header(self) -> JsonDict:
        if isinstance(self._parent, HubSource) and not self.is_downloaded:
            stubs = [self.folder / path.name for path in self._paths]
            for part, stub in zip(self._parts, stubs, strict=True):
                self._parent.download_header(part, MAX_HEADER_BYTES, stub)
            return read_gguf_header(stubs, self.name)
        # Parsing a vocabulary takes seconds, so the result goes in the disk cache.
        code = disk_cache.read_package_sources(
            "checkpoint/gguf/*.py", "checkpoint/families/*.py", "text/tokenizer_files.py"
        )
        entry = disk_cache.get_or_create(
            disk_cache.build_entry_name(self.short_name, "header", self._paths[0].parent),
            disk_cache.hash_key(disk_cache.fingerprint_files(self._paths), code),
            make=lambda path: path.write_text(json.dumps(read_gguf_header(self._paths, self.name))),
        )
        return dict(json.loads(entry.read_bytes()))


def _get_stem(file: str) -> str:
    match = FILE_NAME.fullmatch(file)
    return match["stem"] if match else file


def _list_parts(file: str) -> list[str]:
    """Return the names of all the parts of a split model, given that of any one."""
    match = FILE_NAME.fullmatch(file)
    if not match or not match["count"]:
        return [file]
    stem, count = match["stem"], match["count"]
    extension = file[match.end("count") :]
    parts = [f"{stem}-{number:05}-of-{count}{extension}" for number in range(1, int(count) + 1)]
    return parts or [file]
