"""A checkpoint's files."""

import os
from pathlib import Path

from moekit.checkpoint.stored import Stored, safetensors_in
from moekit.errors import MoekitError
from moekit.files import read_json
from moekit.text.tokenizer_files import TOKENIZER_FILES

ADAPTER_CONFIG = "adapter_config.json"
STEMS = ("model", "consolidated")
Name = str | os.PathLike[str]


class Source:
    """A folder that holds every file already."""

    adapter: "Source | None" = None
    is_implied = False  # the user named only the adapter

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder

    @property
    def label(self) -> str:
        """A short name that does not depend on how the user spelled the model's."""
        in_hub_cache = self.folder.parent.name == "snapshots"
        return (self.folder.parents[1] if in_hub_cache else self.folder).name.split("--")[-1]

    @property
    def identity(self) -> tuple[str, str | None]:
        """A name and a revision that find it from anywhere."""
        return str(self.folder), None

    @property
    def text_folder(self) -> Path:
        """An adapter may bring a tokenizer and a template of its own."""
        own = self.adapter and any(map(self.adapter.has, ("tokenizer.json", "tokenizer.model")))
        return self.adapter.folder if self.adapter and own else self.folder

    @property
    def has_weights(self) -> bool:
        return any(self.has(f"{s}.safetensors{end}") for s in STEMS for end in ("", ".index.json"))

    def fetch_tokenizer(self) -> None:
        for source in filter(None, (self, self.adapter)):
            source.fetch(TOKENIZER_FILES)

    def has(self, file: str) -> bool:
        return (self.folder / file).exists()

    def files(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir())

    def tensors(self) -> dict[str, Stored]:
        files = (safetensors_in(self.folder / file) for file in self.weight_files())
        return {name: stored for file in files for name, stored in file.items()}

    def fetch(self, files: list[str], announce: bool = False) -> None:
        """See that the files which match are in `folder`."""

    def weight_files(self) -> list[str]:
        """One layout's safetensors files, even where a repository has two."""
        for stem in STEMS:
            if self.has(f"{stem}.safetensors"):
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
            if not self.has(shard):
                raise MoekitError(
                    f"{self.name} lacks the shard {shard}. Download or copy it again."
                )
        return shards
