"""A checkpoint's files."""

import os
from pathlib import Path

from moekit.checkpoint.tensor_info import TensorInfo, read_safetensors_header
from moekit.errors import MoekitError
from moekit.text.tokenizer import Tokenizer
from moekit.text.tokenizer_files import (
    TOKENIZER_FILES,
    find_tokenizer_files,
    overlay_tokenizer_files,
)
from moekit.utils.files import read_json

ADAPTER_CONFIG_NAME = "adapter_config.json"
ADAPTER_WEIGHTS_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
STEMS = ("model", "consolidated")
NameOrPath = str | os.PathLike[str]


class CheckpointSource:
    """A folder that holds every file already."""

    adapter: "CheckpointSource | None" = None
    is_implied_by_adapter = False  # the user named only the adapter

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder

    @property
    def short_name(self) -> str:
        """A short name that does not depend on how the user spelled the model's."""
        in_hub_cache = self.folder.parent.name == "snapshots"
        return (self.folder.parents[1] if in_hub_cache else self.folder).name.split("--")[-1]

    @property
    def name_and_revision(self) -> tuple[str, str | None]:
        """A name and a revision that find it from anywhere."""
        return str(self.folder), None

    @property
    def is_mistral_format(self) -> bool:
        """Mistral's own layout has no template, and means Mistral's format."""
        return self.has_file("params.json") and not self.has_file("config.json")

    @property
    def has_tokenizer(self) -> bool:
        return self.has_file("tokenizer.json") or self.has_file("tokenizer.model")

    @property
    def has_weights(self) -> bool:
        return any(
            self.has_file(f"{s}.safetensors{end}") for s in STEMS for end in ("", ".index.json")
        )

    @property
    def is_downloaded(self) -> bool:
        """Whether there are weights, and all of them are on the disk."""
        return self.has_weights

    def load_tokenizer(self) -> Tokenizer | None:
        return Tokenizer.from_files(self.get_tokenizer_files())

    def get_tokenizer_files(self) -> dict[str, Path]:
        """The tokenizer's files by name. An adapter may bring all of them, or only some."""
        self.download(TOKENIZER_FILES)
        files = find_tokenizer_files(self.folder)
        return (
            overlay_tokenizer_files(files, self.adapter.get_tokenizer_files())
            if self.adapter
            else files
        )

    def has_file(self, file: str) -> bool:
        return (self.folder / file).exists()

    def list_files(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir())

    def read_tensor_infos(self) -> dict[str, TensorInfo]:
        tensors: dict[str, TensorInfo] = {}
        for file in self.weight_files():
            shard = read_safetensors_header(self.folder / file)
            if repeated := shard.keys() & tensors.keys():
                raise MoekitError(
                    f"{self.name} has {min(repeated)} in two shards. Download or copy it again."
                )
            tensors |= shard
        return tensors

    def download(self, files: list[str], announce: bool = False) -> None:
        """See that the files which match are in `folder`."""

    def weight_files(self) -> list[str]:
        """One layout's safetensors files, even where a repository has two."""
        for stem in STEMS:
            if self.has_file(f"{stem}.safetensors"):
                return [f"{stem}.safetensors"]
            if index := read_json(self.folder / f"{stem}.safetensors.index.json"):
                return self._shards(index.get("weight_map"))
        raise MoekitError(
            f"{self.name} has no model.safetensors, consolidated.safetensors or index of shards. "
            "Use a copy saved as safetensors or GGUF: pickled weights are not read."
        )

    def _shards(self, weight_map: object) -> list[str]:
        if not isinstance(weight_map, dict) or not weight_map:
            raise MoekitError(f"The index of {self.name} has no weight_map. Download it again.")
        shards = sorted(set(map(str, weight_map.values())))
        for shard in shards:
            if not self.has_file(shard):
                raise MoekitError(
                    f"{self.name} lacks the shard {shard}. Download or copy it again."
                )
        return shards
