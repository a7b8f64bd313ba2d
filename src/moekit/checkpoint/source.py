"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moekit import console
from moekit.errors import MoekitError
from moekit.files import read_json
from moekit.text.tokenizer_files import TOKENIZER_FILES

ADAPTER_CONFIG = "adapter_config.json"
DESCRIPTIONS = [
    "config.json",
    "params.json",
    "generation_config.json",
    "*.safetensors.index.json",
    ADAPTER_CONFIG,
]
Name = str | os.PathLike[str]

STEMS = ("model", "consolidated")
HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(@(?P<revision>.+))?")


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
            "Use a copy saved as safetensors: pickled weights are not read."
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


class HubSource(Source):
    """Files arrive as they are needed. One that is on disk is used without asking the hub."""

    def __init__(self, name: str, repo: str, revision: str | None) -> None:
        self.name, self.repo, self.revision = name, repo, revision
        self.folder = self._download(DESCRIPTIONS)
        self.revision = self.folder.name  # so that every file comes from one commit
        self._listing = self._cached_listing()

    @property
    def identity(self) -> tuple[str, str | None]:
        return self.repo, self.revision

    def has(self, file: str) -> bool:
        return file in self._listing or super().has(file)

    def fetch(self, files: list[str], announce: bool = False) -> None:
        self._download(files, announce)

    def tensor_shapes(self, files: list[str]) -> dict[str, tuple[int, ...]]:
        """From the files' headers alone."""
        from huggingface_hub import parse_safetensors_file_metadata as header

        with self._explaining_failures():
            headers = [header(self.repo, file, revision=self.revision) for file in files]
        return {name: tuple(t.shape) for each in headers for name, t in each.tensors.items()}

    def _cached_listing(self) -> set[str]:
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            return {file.path for file in get_cached_repo_tree(self.repo, revision=self.revision)}
        except errors.CachedRepoTreeNotFoundError:
            return set()

    def _download(self, files: list[str], announce: bool = False) -> Path:
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        def snapshot(offline: bool) -> Path:
            folder = snapshot_download(
                self.repo, revision=self.revision, allow_patterns=files, local_files_only=offline
            )
            return Path(folder)

        with self._explaining_failures():
            if self._cached_listing():
                with suppress(errors.LocalEntryNotFoundError):
                    return snapshot(offline=True)
            if announce:
                console.note(f"Downloading the weights of {self.name}…")
                return snapshot(offline=False)
            with disable_progress_bars():
                return snapshot(offline=False)

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        import httpx2
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise MoekitError(
                f"{self.repo} is gated. Accept its terms at https://huggingface.co/{self.repo}, "
                "then run `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise MoekitError(
                f"{self.repo} has no revision {self.revision}. Name another."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise MoekitError(
                f"{self.name} is neither a folder nor a repository on the hub. "
                "Check the name, or run `hf auth login` if it is private."
            ) from error
        except (OSError, httpx2.HTTPError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
            raise MoekitError(
                f"Cannot download {self.name}: {cause}. "
                "Check the name, the network and the disk, or give a folder."
            ) from error


def locate(model: Name, adapter: Name | None = None) -> Source:
    """A model's files. An adapter, given as either, comes back as its base model's `adapter`."""
    source, extra = _find(model), None if adapter is None else _find(adapter)
    if extra and not extra.has(ADAPTER_CONFIG):
        raise MoekitError(f"{extra.name} has no {ADAPTER_CONFIG}. Give an adapter's folder.")
    if source.has(ADAPTER_CONFIG) and not source.has_weights:
        if extra:
            raise MoekitError(f"{source.name} is an adapter too. Merge it with `moekit convert`.")
        source, extra = _base_of(source), source
        source.is_implied = True
    source.adapter = extra
    return source


def _base_of(adapter: Source) -> Source:
    fields = read_json(adapter.folder / ADAPTER_CONFIG)
    name, revision = str(fields.get("base_model_name_or_path") or ""), fields.get("revision")
    try:
        return _find(f"{name}@{revision}" if revision and HUB_ID.fullmatch(name) else name)
    except MoekitError as error:
        raise MoekitError(
            f"{adapter.name} is an adapter whose base model was not found. {error} "
            f"If it has moved, use -m BASE --adapter {adapter.name}."
        ) from error


def _find(model: Name) -> Source:
    if not isinstance(model, str | os.PathLike):
        raise MoekitError(f"The model is {model!r}. Give a folder or a hub id.")
    name, path = os.fspath(model), Path(os.path.expanduser(model))  # noqa: PTH111
    if name and path.is_dir():
        return Source(name, path.resolve())
    if path.is_file():
        raise MoekitError(f"{name} is a file. Give a folder of safetensors weights, or a hub id.")
    if isinstance(model, str) and (hub_id := HUB_ID.fullmatch(name)):
        return HubSource(name, hub_id["repo"], hub_id["revision"])
    raise MoekitError(f"There is no folder {name!r}. Give a folder, or a hub id like owner/model.")
