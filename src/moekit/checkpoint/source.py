"""Finds the files of a checkpoint in a folder: its safetensors shards and its tokenizer."""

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

WEIGHTS_STEMS = ("model", "consolidated")
"""The stems of the safetensors files in transformers' layout and in Mistral's, by preference."""

NameOrPath = str | os.PathLike[str]


class CheckpointSource:
    """A local folder that holds a model or an adapter. Subclasses cover the hub and GGUF.

    `name` is what the user typed, and appears in messages.
    """

    adapter: "CheckpointSource | None" = None
    is_implied_by_adapter = False  # The user named only the adapter, which names this model.

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder

    @property
    def short_name(self) -> str:
        """A short name that does not depend on how the user spelled the path or the hub id."""
        in_hub_cache = self.folder.parent.name == "snapshots"
        folder = self.folder.parents[1] if in_hub_cache else self.folder
        return folder.name.split("--")[-1]

    @property
    def name_and_revision(self) -> tuple[str, str | None]:
        """A name and a revision that find this checkpoint from any working directory."""
        return str(self.folder), None

    @property
    def is_mistral_format(self) -> bool:
        """Whether this is Mistral's own layout, which implies Mistral's chat template."""
        return self.has_file("params.json") and not self.has_file("config.json")

    @property
    def has_tokenizer(self) -> bool:
        return self.has_file("tokenizer.json") or self.has_file("tokenizer.model")

    @property
    def has_weights(self) -> bool:
        return any(
            self.has_file(f"{stem}.safetensors") or self.has_file(f"{stem}.safetensors.index.json")
            for stem in WEIGHTS_STEMS
        )

    @property
    def is_downloaded(self) -> bool:
        """Whether there are weights, and all of them are on the disk."""
        return self.has_weights

    def has_file(self, file: str) -> bool:
        return (self.folder / file).exists()

    def list_files(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir())

    def download(self, files: list[str], announce: bool = False) -> None:
        """Make sure that the files matching these patterns are in `folder`.

        With `announce`, a download shows its progress. A local folder has nothing to download.
        """

    def load_tokenizer(self) -> Tokenizer | None:
        return Tokenizer.from_files(self.get_tokenizer_files())

    def get_tokenizer_files(self) -> dict[str, Path]:
        """Return the tokenizer's files by name. An adapter may replace all of them, or some."""
        self.download(TOKENIZER_FILES)
        files = find_tokenizer_files(self.folder)
        if self.adapter:
            return overlay_tokenizer_files(files, self.adapter.get_tokenizer_files())
        return files

    def read_tensor_infos(self) -> dict[str, TensorInfo]:
        """Locate every stored tensor, from the headers of the weight files."""
        infos: dict[str, TensorInfo] = {}
        for file in self.get_weight_files():
            shard = read_safetensors_header(self.folder / file)
            if repeated := shard.keys() & infos.keys():
                raise MoekitError(
                    f"{self.name} has {min(repeated)} in two shards. Download or copy it again."
                )
            infos |= shard
        return infos

    def get_weight_files(self) -> list[str]:
        """Return the safetensors files of one layout, even where a repository has both."""
        for stem in WEIGHTS_STEMS:
            if self.has_file(f"{stem}.safetensors"):
                return [f"{stem}.safetensors"]
            if index := read_json(self.folder / f"{stem}.safetensors.index.json"):
                return self._list_shards(index.get("weight_map"))
        raise MoekitError(
            f"{self.name} has no model.safetensors, consolidated.safetensors or index of shards. "
            "Use a copy saved as safetensors or GGUF: pickled weights are not read."
        )

    def _list_shards(self, weight_map: object) -> list[str]:
        if not isinstance(weight_map, dict) or not weight_map:
            raise MoekitError(f"The index of {self.name} has no weight_map. Download it again.")
        shards = sorted(set(map(str, weight_map.values())))
        for shard in shards:
            if not self.has_file(shard):
                raise MoekitError(
                    f"{self.name} lacks the shard {shard}. Download or copy it again."
                )
        return shards
