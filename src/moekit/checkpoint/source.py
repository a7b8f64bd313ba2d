"""A checkpoint's files."""

import os
from pathlib import Path

from moekit.checkpoint.stored import Stored, safetensors_in
from moekit.errors import MoekitError
from moekit.files import read_json
from moekit.text.tokenizer import Tokenizer
from moekit.text.tokenizer_files import (
    OTHER_TEMPLATES,
    TEMPLATE_FILE,
    TOKENIZER_FILES,
    read_templates,
)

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
    def is_mistrals(self) -> bool:
        """Mistral's own layout has no template, and means Mistral's format."""
        return self.has("params.json") and not self.has("config.json")

    @property
    def has_tokenizer(self) -> bool:
        return self.has("tokenizer.json") or self.has("tokenizer.model")

    @property
    def has_weights(self) -> bool:
        return any(self.has(f"{s}.safetensors{end}") for s in STEMS for end in ("", ".index.json"))

    def tokenizer(self) -> Tokenizer | None:
        """An adapter may bring a tokenizer of its own, or only a template."""
        if (tokenizer := Tokenizer.from_folder(self._text_folder())) and self.adapter:
            tokenizer.settings |= read_templates(self.adapter.folder)
        return tokenizer

    def text_files(self) -> dict[str, Path]:
        """Those that `tokenizer` reads, by their names within a folder."""
        wanted = [(self._text_folder(), pattern) for pattern in TOKENIZER_FILES]
        if self.adapter:
            wanted += [(self.adapter.folder, each) for each in (TEMPLATE_FILE, OTHER_TEMPLATES)]
        return {str(p.relative_to(home)): p for home, pattern in wanted for p in home.glob(pattern)}

    def _text_folder(self) -> Path:
        for source in filter(None, (self, self.adapter)):
            source.fetch(TOKENIZER_FILES)
        return self.adapter.folder if self.adapter and self.adapter.has_tokenizer else self.folder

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
