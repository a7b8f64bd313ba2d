"""From logits to a token. NumPy does this, as torch's threads would fight the kernels'."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moekit.errors import MoekitError
from moekit.utils.files import read_json

RANGES: dict[str, tuple[Any, float, float]] = {
    "max_tokens": (Integral, 1, math.inf),
    "min_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 100),
    "top_k": (Integral, -1, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, -math.inf, math.inf),
    "logprobs": (Integral, 0, 100),
    "experts_per_token": (Integral, 1, math.inf),
}
INVALID_TOKEN_ID = -1
"""Chosen in place of a token when the logits are broken."""

BANNED = np.float32(-1e30)
"""A finite shift, so that a banned token can still be chosen where a grammar allows no other."""

STRUCTURED_OUTPUT_OPTIONS = ("json_schema", "regex", "choice", "grammar")
SWITCHES = ("ignore_eos", "skip_special_tokens", "echo", "return_experts", "speculate")
NO_IDS = np.empty(0, np.intp)
GENERATION_CONFIG = "generation_config.json"
FROM_CHECKPOINT = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class SamplingParams:
    """The options of a generation. `docs/usage.md` describes each."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = False
    logprobs: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    echo: bool = False
    json_schema: Any = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    experts_per_token: int | None = None
    disabled_experts: Any = ()
    return_experts: bool = False
    speculate: bool = True

    def __post_init__(self) -> None:
        for name, (kind, low, high) in RANGES.items():
            value = getattr(self, name)
            low = 0 if name == "max_tokens" and self.echo else low  # to score a prompt
            if value is not None and not (isinstance(value, kind) and low <= value <= high):
                what = "a whole number" if kind is Integral else "a number"
                limits = f" from {low} to {high}" if high < math.inf else f", {low} or more"
                raise MoekitError(f"{name} is {value!r}. Give {what}{limits * (low > -math.inf)}.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise MoekitError(
                f"min_tokens is {self.min_tokens}, and max_tokens only {self.max_tokens}. "
                "Raise max_tokens."
            )
        if len(given := self.structured_outputs) > 1:
            raise MoekitError(f"{' and '.join(given)} cannot be combined. Give one of them.")
        if not isinstance(self.stop, Sequence) or not all(
            s and isinstance(s, str) for s in self.stop
        ):
            raise MoekitError(
                f"stop is {self.stop!r}. Give one or more strings that are not empty."
            )
        for name in SWITCHES:
            if getattr(self, name) not in (False, True):
                raise MoekitError(f"{name} is {getattr(self, name)!r}. Give True or False.")
        if not isinstance(self.logit_bias, Mapping) or not all(
            isinstance(token, Integral) and isinstance(bias, Real) and abs(bias) <= 100
            for token, bias in self.logit_bias.items()
        ):
            raise MoekitError("logit_bias must map token ids to numbers from -100 to 100.")
        ids = self.stop_token_ids
        if not isinstance(ids, Sequence) or not all(isinstance(token, Integral) for token in ids):
            raise MoekitError(f"stop_token_ids is {ids!r}. Give a list of token ids.")

    @property
    def structured_outputs(self) -> dict[str, Any]:
        """The options that constrain the answer's text and are set. There is one at most."""
        values = {name: getattr(self, name) for name in STRUCTURED_OUTPUT_OPTIONS}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def is_greedy(self) -> bool:
        return self.temperature <= 1e-5

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @classmethod
    def from_checkpoint(cls, folder: Path, model: str) -> "SamplingParams":
        given = read_json(folder / GENERATION_CONFIG)
        options = {name: given.get(name) for name in FROM_CHECKPOINT}
        if given.get("do_sample") is False:
            options["temperature"] = 0
        try:
            return cls().with_overrides(**options)
        except MoekitError as error:
            raise MoekitError(f"In the {GENERATION_CONFIG} of {model}, {error}") from None

    def with_overrides(self, **options: Any) -> "SamplingParams":
        """With these options changed. One that is `None` stays as it is."""
        names = [option.name for option in fields(self)]
        if unknown := options.keys() - names:
            raise MoekitError(f"Unknown option {min(unknown)!r}. Use any of: {', '.join(names)}.")
        if isinstance(options.get("stop"), str):
            options["stop"] = [options["stop"]]
        return replace(self, **{name: v for name, v in options.items() if v is not None})


class Logprob(NamedTuple):
    """The model's own log-probabilities, before penalties, temperature and filters."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


class SamplingMetadata(NamedTuple):
    """All that the choice of one token depends on, besides its logits."""

    sampling_params: SamplingParams
    uniform: float
    penalized_ids: np.ndarray  # ids that take the repetition penalty
    bias_ids: np.ndarray  # ids whose logits then move; one may come twice
    bias_values: np.ndarray


class Sampler:
    """One request's state. Its n-th token takes its n-th random number, whatever else runs."""

    def __init__(
        self, options: SamplingParams, prompt: Sequence[int], eos_ids: Iterable[int] = ()
    ) -> None:
        self._options = options
        self._random = np.random.default_rng(
            None if options.seed is None else int(options.seed) % 2**64
        )
        self._uniforms: deque[float] = deque()
        biases = options.logit_bias
        self._biases = np.fromiter(biases, np.intp), np.fromiter(biases.values(), np.float32)
        self._seen = set(prompt if options.repetition_penalty != 1 else ())
        self._ends = (
            np.fromiter({*eos_ids, *options.stop_token_ids}, np.intp)
            if options.min_tokens
            else NO_IDS
        )
        self._until_end = options.min_tokens  # tokens that must come before one of those
        self._generated: Counter[int] = Counter()

    def get_metadata(self, skipped: int = 0) -> SamplingMetadata:
        """For the next token, or for a later one if no penalty depends on those between."""
        options, repeated, (shifted, shifts) = self._options, NO_IDS, self._biases
        while len(self._uniforms) <= skipped:
            self._uniforms.append(self._random.random())
        if options.repetition_penalty != 1:
            repeated = np.fromiter(self._seen, np.intp)
        if options.presence_penalty or options.frequency_penalty:
            counts = np.fromiter(self._generated.values(), np.float32)
            shifted = np.append(shifted, np.fromiter(self._generated, np.intp))
            shifts = np.append(
                shifts, -options.presence_penalty - options.frequency_penalty * counts
            )
        if skipped < self._until_end:
            shifted = np.append(shifted, self._ends)
            shifts = np.append(shifts, np.full(len(self._ends), BANNED))
        return SamplingMetadata(options, self._uniforms[skipped], repeated, shifted, shifts)

    def accept(self, token: int) -> None:
        if token == INVALID_TOKEN_ID:
            raise MoekitError(
                "The model's logits are not finite. Check that its weights are sound."
            )
        self._uniforms.popleft()
        self._until_end -= 1
        self._seen.add(token)
        self._generated[token] += 1


def sample_token(logits: np.ndarray, draw: SamplingMetadata) -> int:
    if len(draw.penalized_ids) or len(draw.bias_ids):
        logits, penalty = logits.copy(), np.float32(draw.sampling_params.repetition_penalty)
        logits[draw.penalized_ids] *= penalty ** -np.sign(logits[draw.penalized_ids])
        np.add.at(logits, draw.bias_ids, draw.bias_values)
    token = int(logits.argmax())
    if not math.isfinite(logits[token]):
        return INVALID_TOKEN_ID
    if draw.sampling_params.is_greedy:
        return token
    return _invert(_weights(logits, logits[token], draw.sampling_params), draw.uniform)


def _weights(logits: np.ndarray, top: np.float32, options: SamplingParams) -> np.ndarray:
    """Each token's weight after temperature, top-k, top-p and min-p, in that order."""
    weights = logits - top
    weights *= np.float32(1 / options.temperature)
    np.exp(weights, out=weights)
    if options.top_k > 0:
        _keep(weights, likeliest(logits, options.top_k))
    if options.top_p < 1:
        # Weights below this add up to less than top-p leaves out, so they need no sorting.
        total = float(weights.sum())
        kept = np.flatnonzero(weights >= min((1 - options.top_p) * total / len(weights), 1))
        kept = kept[np.argsort(-weights[kept], kind="stable")]
        last = weights[kept].cumsum(dtype=np.float64).searchsorted(options.top_p * total)
        _keep(weights, kept[: last + 1])
    if options.min_p:
        weights *= weights >= options.min_p
    return weights


def _keep(weights: np.ndarray, ids: np.ndarray) -> None:
    kept = weights[ids]
    weights.fill(0)
    weights[ids] = kept


def _invert(weights: np.ndarray, uniform: float, stretch: int = 256) -> int:
    """Invert the cumulative sum, which is serial, over stretches first and then within one."""
    index = 0
    if len(weights) > stretch:
        sums = np.add.reduceat(weights, np.arange(0, len(weights), stretch)).astype(np.float64)
        ends = sums.cumsum()
        chosen = int(ends.searchsorted(uniform * ends[-1], "right"))
        uniform = min(max(1 - (ends[chosen] - uniform * ends[-1]) / sums[chosen], 0), 1 - 1e-9)
        index, weights = chosen * stretch, weights[chosen * stretch : (chosen + 1) * stretch]
    ends = weights.cumsum(dtype=np.float64)
    return index + int(ends.searchsorted(uniform * ends[-1], "right"))


def likeliest(logits: np.ndarray, count: int) -> np.ndarray:
    """The ids of the highest logits, best first. Ties go to the lower id."""
    if not count:
        return np.empty(0, np.intp)
    count = min(count, len(logits))
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def compute_logprobs(logits: np.ndarray, token: int, alternatives: int) -> Logprob:
    top = logits.max()
    normaliser = float(top) + math.log(np.exp(logits - top).sum(dtype=np.float64))
    others = {int(i): float(logits[i]) - normaliser for i in likeliest(logits, alternatives)}
    return Logprob(token, float(logits[token]) - normaliser, others)
