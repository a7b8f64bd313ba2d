"""Downloads a checkpoint from the Hugging Face hub, one file at a time as each is needed."""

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

CONFIG_FILES = [
    "config.json",
    "params.json",
    "generation_config.json",
    "*.safetensors.index.json",
    ADAPTER_CONFIG_NAME,
]
"""The small files that describe a checkpoint. They are downloaded before any others."""

SUPERSEDED_BY = {
    "params.json": "config.json",
    "consolidated.safetensors.index.json": "model.safetensors*",
    "tokenizer.model*": "tokenizer.json",
    "added_tokens.json": "tokenizer.json",
    "special_tokens_map.json": "tokenizer.json",
}
"""Files that transformers may not download, each with the one that it reads in their place."""

# A repository is assumed to have these files until its listing has been downloaded.
ASSUMED_ADAPTER_FILES = ("tokenizer.json", "tokenizer_config.json")
ASSUMED_MODEL_FILES = ("config.json", "generation_config.json", *ASSUMED_ADAPTER_FILES)

PROBE_TIMEOUT_SECONDS = 5


class HubUnreachableError(MoekitError):
    """The hub did not deliver a file, which does not mean that the checkpoint is faulty."""


class HubSource(CheckpointSource):
    """A repository on the hub. A file that is already in the cache is used without a request.

    transformers and PEFT fill the same cache, but file by file, and often with no listing of the
    repository's files.
    """

    def __init__(
        self, name: str, repo: str, revision: str | None, needs_listing: bool = False
    ) -> None:
        self.name = name
        self.repo = repo
        self.revision = revision
        self._listing: dict[str, int] = {}  # The size of each file in the repository.
        self._unavailable: set[str] = set()  # Files that were missing while the hub was down.

        # A branch or a tag that the user names may have moved, so the hub is asked again.
        is_pinned = revision is None or re.fullmatch(r"[0-9a-f]{40}", revision)
        has_cached_weights = self._open_cached_snapshot() and self._has_all_weights()
        knows_files = self._listing or (has_cached_weights and not needs_listing)
        if not (is_pinned and knows_files) or self._find_missing(CONFIG_FILES):
            if has_cached_weights:
                self._download_if_reachable(CONFIG_FILES)
            else:
                self.folder = self._download(CONFIG_FILES)
        self.revision = self.folder.name  # Every later file comes from this same commit.
        self._listing = self._read_cached_listing()

    @property
    def name_and_revision(self) -> tuple[str, str | None]:
        return self.repo, self.revision

    @property
    def is_downloaded(self) -> bool:
        return self.has_weights and all(
            (self.folder / file).exists() for file in self.get_weight_files()
        )

    def has_file(self, file: str) -> bool:
        return file in self._listing or super().has_file(file)

    def list_files(self) -> list[str]:
        return sorted(self._listing or super().list_files())

    def download(self, files: list[str], announce: bool = False) -> None:
        if not self._find_missing(files):
            return
        if announce or not self._has_all_weights():
            self._download(files, announce)
        else:
            self._download_if_reachable(files)
        self._listing = self._read_cached_listing()

    def read_tensor_infos(self) -> dict[str, TensorInfo]:
        """If the weights are not downloaded yet, request only their safetensors headers."""
        from huggingface_hub import parse_safetensors_file_metadata

        if self.is_downloaded:
            return super().read_tensor_infos()
        infos: dict[str, TensorInfo] = {}
        for file in self.get_weight_files():
            with self._translate_errors():
                header = parse_safetensors_file_metadata(self.repo, file, revision=self.revision)
            entries = {name: asdict(tensor) for name, tensor in header.tensors.items()}
            infos |= parse_safetensors_header(self.folder / file, entries, header.metadata)
        return infos

    def download_header(self, file: str, num_bytes: int, target: Path) -> None:
        """Download a file's first bytes into `target`, a sparse file of the full length."""
        from huggingface_hub import get_session, hf_hub_url, utils

        url = hf_hub_url(self.repo, file, revision=self.revision)
        headers = utils.build_hf_headers() | {"Range": f"bytes=0-{num_bytes - 1}"}
        with self._translate_errors():
            response = get_session().get(url, headers=headers, follow_redirects=True)
            utils.hf_raise_for_status(response)
        with target.open("wb") as copy:
            copy.write(response.content)
            copy.truncate(self._listing[file])

    def _open_cached_snapshot(self) -> bool:
        """Set the folder and the listing from the cache, and return whether it has the revision."""
        from huggingface_hub import errors, snapshot_download

        with self._translate_errors(), suppress(errors.LocalEntryNotFoundError):
            folder = snapshot_download(
                self.repo, revision=self.revision, allow_patterns=[], local_files_only=True
            )
            self._listing = self._read_cached_listing()
            self.folder = Path(folder)
            return True
        return False

    def _read_cached_listing(self) -> dict[str, int]:
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            tree = get_cached_repo_tree(self.repo, revision=self.revision)
            return {file.path: file.size for file in tree}
        except errors.CachedRepoTreeNotFoundError:
            return {}

    def _has_all_weights(self) -> bool:
        """Return whether the disk has all of the model's weights, or the adapter's."""
        on_disk = CheckpointSource(self.name, self.folder)
        with suppress(MoekitError):
            return any(map(on_disk.has_file, ADAPTER_WEIGHTS_NAMES)) or bool(
                on_disk.get_weight_files()
            )
        return False

    def _find_missing(self, patterns: list[str]) -> list[str]:
        """Return the files that match and are needed, but are not on the disk."""
        unneeded = [file for file, other in SUPERSEDED_BY.items() if any(self.folder.glob(other))]
        is_adapter = self.has_file(ADAPTER_CONFIG_NAME)
        assumed = ASSUMED_ADAPTER_FILES if is_adapter else ASSUMED_MODEL_FILES
        return [
            file
            for file in self._listing or assumed
            if any(fnmatch(file, pattern) for pattern in patterns)
            and not any(fnmatch(file, pattern) for pattern in unneeded)
            and not (self.folder / file).exists()
            and file not in self._unavailable
        ]

    def _download_if_reachable(self, files: list[str]) -> None:
        """Carry on without the hub if it fails, as transformers does with a cached model."""
        from huggingface_hub import repo_info

        # Every error is ignored, since a private repository without its token is "not found".
        with suppress(MoekitError):
            # A download would retry for half a minute, so one quick request comes first.
            with self._translate_errors():
                repo_info(self.repo, revision=self.revision, timeout=PROBE_TIMEOUT_SECONDS)
            self.folder = self._download(files)
            return
        if missing := self._find_missing(files):
            logger.warning(
                f"The hub cannot be asked for {', '.join(missing)}, "
                f"so {self.name} is used as cached."
            )
            self._unavailable.update(missing)

    def _download(self, files: list[str], announce: bool = False) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        logging.getLogger(snapshot_download.__module__).addFilter(_hide_no_match_warning)
        if announce:
            logger.info(f"Downloading the weights of {self.name}…")
        with self._translate_errors(), nullcontext() if announce else disable_progress_bars():
            snapshot = snapshot_download(self.repo, revision=self.revision, allow_patterns=files)
            folder = Path(snapshot)
            folder.mkdir(parents=True, exist_ok=True)  # It does not exist if no file matched.
        return folder

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn the hub client's exceptions into one-line errors with a remedy."""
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


def _hide_no_match_warning(record: logging.LogRecord) -> bool:
    """A repository of GGUF files has none of `CONFIG_FILES`, which is not worth a warning."""
    return not record.getMessage().startswith("No files matched")
