"""A checkpoint on the Hugging Face hub."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

from moekit.checkpoint.source import ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAMES, CheckpointSource
from moekit.checkpoint.tensor_info import TensorInfo, parse_safetensors_header
from moekit.errors import MoekitError

logger = logging.getLogger(__name__)

DESCRIPTIONS = [
    "config.json",
    "params.json",
    "generation_config.json",
    "*.safetensors.index.json",
    ADAPTER_CONFIG_NAME,
]
SUPERSEDED = {
    "params.json": "config.json",
    "consolidated.safetensors.index.json": "model.safetensors*",
    "tokenizer.model*": "tokenizer.json",
    "added_tokens.json": "tokenizer.json",
    "special_tokens_map.json": "tokenizer.json",
}
"""Files that transformers may leave on the hub, each with the one that it reads in their place."""

TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
USUAL = ("config.json", "generation_config.json", *TOKENIZER)
"""A model's repository is taken to have these, until its listing has been fetched."""

PROBE_SECONDS = 5


class HubUnreachableError(MoekitError):
    """The hub did not give a file, which says nothing about the checkpoint."""


class HubSource(CheckpointSource):
    """Files arrive as they are needed. One that is on disk is used without asking the hub.

    transformers and PEFT fill the same cache, but file by file, and often with no listing.
    """

    def __init__(
        self, name: str, repo: str, revision: str | None, needs_listing: bool = False
    ) -> None:
        self.name, self.repo, self.revision = name, repo, revision
        self._listing: dict[str, int] = {}
        self._unavailable: set[str] = set()
        is_fixed = revision is None or re.fullmatch(r"[0-9a-f]{40}", revision)
        is_cached = self._open_cached()
        is_usable = is_cached and self._has_all_weights()
        is_known = self._listing or (is_usable and not needs_listing)
        if not (is_fixed and is_known) or self._missing(DESCRIPTIONS):  # a branch may have moved
            if is_usable:
                self._download_if_reachable(DESCRIPTIONS)
            else:
                self.folder = self._download(DESCRIPTIONS)
        self.revision = self.folder.name  # so that every file comes from one commit
        self._listing = self._cached_listing()

    @property
    def name_and_revision(self) -> tuple[str, str | None]:
        return self.repo, self.revision

    @property
    def is_downloaded(self) -> bool:
        return self.has_weights and all((self.folder / f).exists() for f in self.weight_files())

    def has_file(self, file: str) -> bool:
        return file in self._listing or super().has_file(file)

    def download(self, files: list[str], announce: bool = False) -> None:
        if not self._missing(files):
            return
        if announce or not self._has_all_weights():
            self._download(files, announce)
        else:
            self._download_if_reachable(files)
        self._listing = self._cached_listing()

    def list_files(self) -> list[str]:
        return sorted(self._listing or super().list_files())

    def read_tensor_infos(self) -> dict[str, TensorInfo]:
        """From the files' headers alone, if they have not been fetched."""
        from huggingface_hub import parse_safetensors_file_metadata

        if self.is_downloaded:
            return super().read_tensor_infos()
        tensors: dict[str, TensorInfo] = {}
        for file in self.weight_files():
            with self._explaining_failures():
                header = parse_safetensors_file_metadata(self.repo, file, revision=self.revision)
            entries = {name: asdict(tensor) for name, tensor in header.tensors.items()}
            tensors |= parse_safetensors_header(self.folder / file, entries, header.metadata)
        return tensors

    def download_header(self, file: str, size: int, target: Path) -> None:
        """A stand-in for a file: its first bytes, and a hole as long as the rest."""
        from huggingface_hub import get_session, hf_hub_url, utils

        url = hf_hub_url(self.repo, file, revision=self.revision)
        headers = utils.build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
        with self._explaining_failures():
            reply = get_session().get(url, headers=headers, follow_redirects=True)
            utils.hf_raise_for_status(reply)
        with target.open("wb") as copy:
            copy.write(reply.content)
            copy.truncate(self._listing[file])

    def _open_cached(self) -> bool:
        """Sets the folder and the listing from the cache, if it has a snapshot of the revision."""
        from huggingface_hub import errors, snapshot_download

        with self._explaining_failures(), suppress(errors.LocalEntryNotFoundError):
            folder = snapshot_download(
                self.repo, revision=self.revision, allow_patterns=[], local_files_only=True
            )
            self.folder, self._listing = Path(folder), self._cached_listing()
            return True
        return False

    def _has_all_weights(self) -> bool:
        """Whether the disk has the model's weights, or the adapter's."""
        on_disk = CheckpointSource(self.name, self.folder)
        with suppress(MoekitError):
            return any(map(on_disk.has_file, ADAPTER_WEIGHTS_NAMES)) or bool(on_disk.weight_files())
        return False

    def _missing(self, patterns: list[str]) -> list[str]:
        """The files that match, and are needed, but are not on the disk."""
        unneeded = [file for file, other in SUPERSEDED.items() if any(self.folder.glob(other))]
        expected = TOKENIZER if self.has_file(ADAPTER_CONFIG_NAME) else USUAL
        return [
            file
            for file in self._listing or expected
            if any(fnmatch(file, pattern) for pattern in patterns)
            and not any(fnmatch(file, pattern) for pattern in unneeded)
            and not (self.folder / file).exists()
            and file not in self._unavailable
        ]

    def _cached_listing(self) -> dict[str, int]:
        """Each file's size."""
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            tree = get_cached_repo_tree(self.repo, revision=self.revision)
            return {file.path: file.size for file in tree}
        except errors.CachedRepoTreeNotFoundError:
            return {}

    def _download_if_reachable(self, files: list[str]) -> None:
        """A model whose weights are cached loads without the hub, as it does in transformers."""
        from huggingface_hub import repo_info

        # A download would try again for half a minute, so one quick request comes first.
        with suppress(MoekitError):  # a private repository without its token is "not found"
            with self._explaining_failures():
                repo_info(self.repo, revision=self.revision, timeout=PROBE_SECONDS)
            self.folder = self._download(files)
            return
        if missing := self._missing(files):
            absent = ", ".join(missing)
            logger.info(f"The hub cannot be asked for {absent}, so {self.name} is used as cached.")
            self._unavailable.update(missing)

    def _download(self, files: list[str], announce: bool = False) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        logging.getLogger(snapshot_download.__module__).addFilter(_is_news)
        if announce:
            logger.info(f"Downloading the weights of {self.name}…")
        with self._explaining_failures(), nullcontext() if announce else disable_progress_bars():
            folder = Path(
                snapshot_download(self.repo, revision=self.revision, allow_patterns=files)
            )
            folder.mkdir(parents=True, exist_ok=True)  # even if no file matched
        return folder

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        import httpx2
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise HubUnreachableError(
                f"{self.repo} is gated. Accept its terms at https://huggingface.co/{self.repo}, "
                "then run `hf auth login`."
            ) from error
        except errors.SafetensorsParsingError as error:
            raise MoekitError(f"{self.name} is damaged ({error}). Use another copy.") from error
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
            raise HubUnreachableError(
                f"Cannot download {self.name}: {cause}. "
                "Check the name, the network and the disk, or give a folder."
            ) from error


def _is_news(record: logging.LogRecord) -> bool:
    """A repository of GGUF files has none of the usual descriptions."""
    return not record.getMessage().startswith("No files matched")
