"""Routing traces: each token's experts and gates, streamed by window from a model or a file.

A trace file is a zip of one `.npy` for each window, and then `trace.json`, which describes them.
"""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moekit.data.reader import DatasetLike
from moekit.data.token_chunks import TokenChunk, iter_token_chunks
from moekit.engine.request import WaitableRequest
from moekit.engine.runners.base import RunnerOutput
from moekit.errors import MoekitError
from moekit.llm import LLM
from moekit.utils.files import require_version
from moekit.utils.output_paths import require_output_path, stage_output

DEFAULT_WINDOW = 512
FORMAT_VERSION = 1
METADATA_FILE = "trace.json"


class TraceWindow(NamedTuple):
    """The routing of one window of a document."""

    domain: int
    document: int
    tokens: np.ndarray
    ids: np.ndarray  # [tokens, MoE layers, top_k], with the best expert first
    gates: np.ndarray  # [tokens, MoE layers, top_k]


@dataclass(frozen=True)
class TraceMetadata:
    """The description of a trace. The field names are the keys of `trace.json`."""

    identity: dict[str, Any]  # The model's `model_info`.
    window: int
    domains: list[str]
    layers: list[int]  # The indices of the MoE layers.
    experts: int  # The number of routed experts in a layer.
    chosen: int  # The router's top-k.
    pieces: dict[int, bytes] = field(default_factory=dict)  # The bytes of each token seen so far.


class Trace(NamedTuple):
    """A trace, whose windows can be read once."""

    metadata: TraceMetadata
    windows: Iterator[TraceWindow]


class TraceRequest(WaitableRequest):
    """A prefill that records every token's routing, and computes no logits."""

    needs_routing = True

    def __init__(self, domain: int, chunk: TokenChunk, prefix: list[int]) -> None:
        super().__init__(prefix + chunk.ids, len(prefix) + len(chunk.ids))
        self.skip_prefix_cache = True
        self._domain = domain
        self._token_chunk = chunk
        self._expert_ids: list[np.ndarray] = []  # One array for each chunk of the prefill.
        self._gates: list[np.ndarray] = []

    def on_chunk(self, output: RunnerOutput) -> None:
        ids, gates = output.chunk_routing
        if self.num_computed_tokens == len(ids):  # This is the first chunk, or follows preemption.
            self._expert_ids.clear()
            self._gates.clear()
        self._expert_ids.append(ids)
        self._gates.append(gates)

    def on_output(self, output: RunnerOutput) -> None:
        raise AssertionError("A trace request asks for no logits.")

    def to_window(self, top_k: int) -> TraceWindow:
        """Return the recorded routing, without the prefix's."""
        document, tokens = self._token_chunk

        def join(chunks: list[np.ndarray]) -> np.ndarray:
            return np.concatenate([chunk[..., :top_k] for chunk in chunks])[-len(tokens) :]

        return TraceWindow(
            self._domain, document, np.array(tokens), join(self._expert_ids), join(self._gates)
        )


def trace_routing(
    llm: LLM,
    domains: Mapping[str, DatasetLike],
    window: int | None = None,
    max_tokens: int | None = None,
) -> Trace:
    """Trace a model's routing over each domain. The model runs as the windows are read.

    Each window is a sequence of its own. It follows a BOS if the model takes one, and the BOS is
    left out of the trace.
    """
    config = llm.config
    tokenizer = llm.input_processor.require_tokenizer()
    if not config.num_moe_layers:
        raise MoekitError("This model has no experts. Give an MoE model.")
    prefix = tokenizer.encode_prompt("")
    max_window = llm.max_model_len - len(prefix)
    if window is None:
        window = min(DEFAULT_WINDOW, max_window)
    if not 2 <= window <= max_window:
        raise MoekitError(f"The window is {window}. Give 2 to {max_window:,} tokens.")
    layers = [layer for layer in range(config.num_layers) if layer not in config.dense_layers]
    metadata = TraceMetadata(
        llm.model_info, window, list(domains), layers, config.num_experts, config.top_k
    )

    def iter_requests() -> Iterator[TraceRequest]:
        for domain, data in enumerate(domains.values()):
            for chunk in iter_token_chunks(data, tokenizer, window, max_tokens):
                llm.input_processor.validate_token_ids(chunk.ids)
                for token in set(chunk.ids) - metadata.pieces.keys():
                    metadata.pieces[token] = tokenizer.token_bytes(token)
                yield TraceRequest(domain, chunk, prefix)

    max_concurrency = 2 + 4 * llm.engine.scheduler.max_num_batched_tokens // min(window, 128)
    finished = llm.run_requests(iter_requests(), max_concurrency)
    return Trace(metadata, (request.to_window(config.top_k) for request in finished))


def tee_to_file(source: Trace, path: Path, overwrite: bool) -> Trace:
    """Return the same trace, and save it as it is read. The file appears after the last window."""
    require_output_path(path, overwrite)

    def iter_windows() -> Iterator[TraceWindow]:
        with (
            stage_output(path, overwrite) as staged,
            zipfile.ZipFile(staged, "w", zipfile.ZIP_DEFLATED) as file,
        ):
            for number, window in enumerate(source.windows):
                rows = np.empty(len(window.tokens), _row_dtype(*window.ids.shape[1:]))
                rows["token"] = window.tokens
                rows["ids"] = window.ids
                rows["gates"] = window.gates
                with file.open(f"{number}-{window.domain}-{window.document}.npy", "w") as entry:
                    np.save(entry, rows)
                yield window
            pieces = {token: piece.hex() for token, piece in source.metadata.pieces.items()}
            fields = asdict(source.metadata) | {"moekit_format": FORMAT_VERSION, "pieces": pieces}
            file.writestr(METADATA_FILE, json.dumps(fields))

    return Trace(source.metadata, iter_windows())


def is_trace(path: object) -> bool:
    """Return whether `path` looks like a saved trace, which is a zip file."""
    return isinstance(path, str | Path) and zipfile.is_zipfile(path)


def read_trace(path: str | Path) -> Trace:
    """Open a saved trace. Its windows are read as they are needed."""
    damaged = MoekitError(f"{path} is not a trace, or is damaged. Make it again with --save-trace.")
    try:
        with zipfile.ZipFile(path) as file:
            fields = json.loads(file.read(METADATA_FILE))
    except (zipfile.BadZipFile, KeyError, ValueError):
        raise damaged from None
    require_version(fields.pop("moekit_format", None), FORMAT_VERSION, path)
    pieces = {int(token): bytes.fromhex(piece) for token, piece in fields["pieces"].items()}

    def iter_windows() -> Iterator[TraceWindow]:
        with zipfile.ZipFile(path) as file:
            for name in file.namelist()[:-1]:
                _, domain, document = map(int, name.removesuffix(".npy").split("-"))
                try:
                    with file.open(name) as entry:
                        rows = np.load(entry)
                except (zipfile.BadZipFile, zlib.error, ValueError):
                    raise damaged from None
                ids = rows["ids"].astype(int)
                yield TraceWindow(domain, document, rows["token"], ids, rows["gates"])

    return Trace(TraceMetadata(**fields | {"pieces": pieces}), iter_windows())


def _row_dtype(num_layers: int, top_k: int) -> np.dtype[Any]:
    """Return the stored record of one token."""
    shape = num_layers, top_k
    return np.dtype([("token", "<i4"), ("ids", "<i2", shape), ("gates", "<f4", shape)])
