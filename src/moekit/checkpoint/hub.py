"""A checkpoint on the Hugging Face hub."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from moekit import console
from moekit.checkpoint.source import ADAPTER_CONFIG, Source
from moekit.checkpoint.stored import Stored, from_header
from moekit.errors import MoekitError

DESCRIPTIONS = [
    "config.json",
    "params.json",
    "generation_config.json",
    "*.safetensors.index.json",
    ADAPTER_CONFIG,
]


class Unreachable(MoekitError):
    """The hub did not give a file, which says nothing about the checkpoint."""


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

    def files(self) -> list[str]:
        return sorted(self._listing or super().files())

    def tensors(self) -> dict[str, Stored]:
        """From the files' headers alone, if they have not been fetched."""
        from huggingface_hub import parse_safetensors_file_metadata

        if all((self.folder / file).exists() for file in self.weight_files()):
            return super().tensors()
        tensors: dict[str, Stored] = {}
        for file in self.weight_files():
            with self._explaining_failures():
                header = parse_safetensors_file_metadata(self.repo, file, revision=self.revision)
            entries = {name: asdict(tensor) for name, tensor in header.tensors.items()}
            tensors |= from_header(self.folder / file, entries, header.metadata)
        return tensors

    def copy_start(self, file: str, size: int, target: Path) -> None:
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

    def _cached_listing(self) -> dict[str, int]:
        """Each file's size."""
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            tree = get_cached_repo_tree(self.repo, revision=self.revision)
            return {file.path: file.size for file in tree}
        except errors.CachedRepoTreeNotFoundError:
            return {}

    def _download(self, files: list[str], announce: bool = False) -> Path:
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        logging.getLogger(snapshot_download.__module__).addFilter(_is_news)

        def snapshot(offline: bool) -> Path:
            folder = snapshot_download(
                self.repo, revision=self.revision, allow_patterns=files, local_files_only=offline
            )
            Path(folder).mkdir(parents=True, exist_ok=True)  # even if no file matched
            return Path(folder)

        with self._explaining_failures():
            is_fixed = self.revision is None or re.fullmatch(r"[0-9a-f]{40}", self.revision)
            if is_fixed and self._cached_listing():  # a branch that is named may have moved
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
            raise Unreachable(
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
            raise Unreachable(
                f"Cannot download {self.name}: {cause}. "
                "Check the name, the network and the disk, or give a folder."
            ) from error


def _is_news(record: logging.LogRecord) -> bool:
    """A repository of GGUF files has none of the usual descriptions."""
    return not record.getMessage().startswith("No files matched")
