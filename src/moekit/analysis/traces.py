"""Each token's experts and gates, a window at a time: from a model, or from a saved trace.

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

WINDOW = 512
VERSION, DESCRIPTION = 1, "trace.json"


class TraceWindow(NamedTuple):
    domain: int
    document: int
    tokens: np.ndarray
    ids: np.ndarray  # [tokens, layers with experts, chosen], best first
    gates: np.ndarray


@dataclass(frozen=True)
class TraceMetadata:
    identity: dict[str, Any]
    window: int
    domains: list[str]
    layers: list[int]  # those with experts
    experts: int
    chosen: int
    pieces: dict[int, bytes] = field(default_factory=dict)  # of the tokens met so far


class Trace(NamedTuple):
    metadata: TraceMetadata
    windows: Iterator[TraceWindow]


class TraceRequest(WaitableRequest):
    """Records every token's routing, and asks for no logits."""

    needs_routing = True

    def __init__(self, domain: int, passage: TokenChunk, opening: list[int]) -> None:
        super().__init__(opening + passage.ids, len(opening) + len(passage.ids))
        self.skip_prefix_cache, self.domain, self.passage = True, domain, passage
        self._chunks: list[tuple[np.ndarray, ...]] = []

    def on_chunk(self, prediction: RunnerOutput) -> None:
        if self.num_computed_tokens == len(
            prediction.chunk_routing[0]
        ):  # also after it has had to start again
            self._chunks.clear()
        self._chunks.append(prediction.chunk_routing)

    def on_output(self, prediction: RunnerOutput) -> None:
        raise AssertionError("no row was wanted")

    def window(self, chosen: int) -> TraceWindow:
        ids, gates = (
            np.concatenate([chunk[i][..., :chosen] for chunk in self._chunks])[
                -len(self.passage.ids) :
            ]
            for i in range(2)
        )
        return TraceWindow(
            self.domain, self.passage.document_index, np.array(self.passage.ids), ids, gates
        )


def trace_routing(
    llm: LLM,
    domains: Mapping[str, DatasetLike],
    window: int | None = None,
    max_tokens: int | None = None,
) -> Trace:
    """A window starts afresh, after a BOS if the model takes one. That token is left out."""
    config, tokenizer = llm.config, llm.input_processor.require_tokenizer()
    if not config.num_moe_layers:
        raise MoekitError("This model has no experts. Give one that has.")
    opening = tokenizer.encode_prompt("")
    window = min(WINDOW, llm.max_model_len - len(opening)) if window is None else window
    if not 2 <= window <= llm.max_model_len - len(opening):
        raise MoekitError(
            f"The window is {window}. Give 2 to {llm.max_model_len - len(opening):,} tokens."
        )
    layers = [layer for layer in range(config.num_layers) if layer not in config.dense_layers]
    setting = TraceMetadata(
        llm.model_info, window, list(domains), layers, config.num_experts, config.top_k
    )

    def requests() -> Iterator[TraceRequest]:
        for domain, data in enumerate(domains.values()):
            for passage in iter_token_chunks(data, tokenizer, window, max_tokens):
                llm.input_processor.validate_token_ids(passage.ids)
                new = set(passage.ids) - setting.pieces.keys()
                setting.pieces.update({token: tokenizer.token_bytes(token) for token in new})
                yield TraceRequest(domain, passage, opening)

    at_once = 2 + 4 * llm.engine.scheduler.max_num_batched_tokens // min(window, 128)
    return Trace(
        setting, (done.window(config.top_k) for done in llm.run_requests(requests(), at_once))
    )


def tee_to_file(source: Trace, path: Path, overwrite: bool) -> Trace:
    """The same trace, which is in the file once it has been read to its end."""
    require_output_path(path, overwrite)

    def windows() -> Iterator[TraceWindow]:
        with (
            stage_output(path, overwrite) as staged,
            zipfile.ZipFile(staged, "w", zipfile.ZIP_DEFLATED) as file,
        ):
            for number, window in enumerate(source.windows):
                rows = np.empty(len(window.tokens), _row(*window.ids.shape[1:]))
                rows["token"], rows["ids"], rows["gates"] = window[2:]
                with file.open(f"{number}-{window.domain}-{window.document}.npy", "w") as entry:
                    np.save(entry, rows)
                yield window
            pieces = {token: piece.hex() for token, piece in source.metadata.pieces.items()}
            fields = asdict(source.metadata) | {"moekit_format": VERSION, "pieces": pieces}
            file.writestr(DESCRIPTION, json.dumps(fields))

    return Trace(source.metadata, windows())


def is_trace(path: object) -> bool:
    return isinstance(path, str | Path) and zipfile.is_zipfile(path)


def read_trace(path: str | Path) -> Trace:
    damaged = MoekitError(f"{path} is not a trace, or is damaged. Make it again with --save-trace.")
    try:
        with zipfile.ZipFile(path) as file:
            fields = json.loads(file.read(DESCRIPTION))
    except (zipfile.BadZipFile, KeyError, ValueError):
        raise damaged from None
    require_version(fields.pop("moekit_format", None), VERSION, path)
    pieces = {int(token): bytes.fromhex(piece) for token, piece in fields["pieces"].items()}

    def windows() -> Iterator[TraceWindow]:
        with zipfile.ZipFile(path) as file:
            for name in file.namelist()[:-1]:
                _, domain, document = map(int, name.removesuffix(".npy").split("-"))
                try:
                    with file.open(name) as entry:
                        rows = np.load(entry)
                except (zipfile.BadZipFile, zlib.error, ValueError):
                    raise damaged from None
                yield TraceWindow(
                    domain, document, rows["token"], rows["ids"].astype(int), rows["gates"]
                )

    return Trace(TraceMetadata(**fields | {"pieces": pieces}), windows())


def _row(layers: int, chosen: int) -> np.dtype[Any]:
    each = layers, chosen
    return np.dtype([("token", "<i4"), ("ids", "<i2", each), ("gates", "<f4", each)])
