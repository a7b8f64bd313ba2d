"""All that can be settled or refused before any weights are fetched."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from typing import Any

import numpy as np

from moekit.checkpoint.formats import parameter_counts
from moekit.checkpoint.share import Cut, Share
from moekit.errors import MoekitError
from moekit.parallel.ranks import Ranks
from moekit.text.chat import ChatFormat
from moekit.training.architectures import CAPACITY_FACTORS
from moekit.training.balance import Balance
from moekit.training.conversations import ConversationEncoder, unmarked
from moekit.training.data import Corpus, Examples
from moekit.training.encoding import Encoder
from moekit.training.memory import find_footing
from moekit.training.optimiser import Schedule
from moekit.training.origin import Origin
from moekit.training.settings import Settings, SftSettings, TrainSettings

NEW_RATE = 0.5
"""Over the width, this is a new model's learning rate."""

FULL_RATES = {"train": 3e-5, "sft": 1e-5, "dpo": 1e-6}
LORA_RATES = {"train": 2e-4, "sft": 2e-4, "dpo": 5e-5}


class Plan:
    def __init__(
        self,
        task: str,
        settings: Settings,
        corpora: Sequence[Corpus],
        for_evaluation: Sequence[Corpus],
        date: datetime,
        ranks: Ranks,
        exact_prompts: bool = True,
    ) -> None:
        self.task, self.settings, self.date, s = task, settings, date, settings
        self.origin = origin = Origin(s, corpora)
        self.ranks = ranks
        Share(Cut(0, s.expert_parallel)).config(origin.config)  # refuses what cannot be dealt
        self.balance = self._balance()
        is_chat = isinstance(s, SftSettings) and not s.raw
        chat = ChatFormat(origin.tokenizer, now=date) if is_chat else None
        # Runs from before `exact_prompts` also ended an answer only at an EOS that a config states.
        ends = origin.eos_ids if exact_prompts else origin.stated_eos_ids
        encoder = Encoder(
            ConversationEncoder(origin.tokenizer, chat, ends, origin.context, exact_prompts)
        )
        self.examples = examples = Examples(
            task, encoder, corpora, for_evaluation, s.held_out, s.seed
        )
        if examples.store.largest_id >= origin.config.vocab_size:
            raise MoekitError("The tokenizer has more tokens than the model. Use the model's own.")

        self.length = (
            s.steps * s.batch_size if s.steps else math.ceil(s.epochs * examples.per_epoch)
        )
        steps = math.ceil(self.length / s.batch_size)
        rate = (FULL_RATES if s.full else LORA_RATES)[task]
        self.schedule = Schedule(
            s.schedule or ("steps" if task == "train" else "linear"),
            s.lr or (min(NEW_RATE / origin.config.width, 3e-3) if origin.is_new else rate),
            min(steps // 20, 2000) if s.warmup is None else s.warmup,
            steps,
        )
        # Scoring what was held out should stay a small part of even a short run.
        scored = len(examples.held_out) if for_evaluation else max(self.length // 4, 16)
        self.held_out: list[int] = examples.held_out[:scored].tolist()
        self.eval_every = s.eval_every or max(
            10 * len(self.held_out) // s.batch_size, steps // 20, 1
        )
        self.footing = find_footing(
            origin.config, s, origin.trained, examples.longest, origin.quantised, ranks
        )

    def step(self, number: int) -> list[int]:
        """The indices of a step's examples. Steps count from 1."""
        size = self.settings.batch_size
        return self.examples.indices((number - 1) * size, min(number * size, self.length))

    def facts(self) -> dict[str, Any]:
        examples, (total, active) = self.examples, parameter_counts(self.origin.config)
        sample = [
            [
                {"learned": bool(learned), "text": self._decoded([*run])}
                for learned, run in groupby(sequence, lambda token: token >= 0)
            ]
            for sequence in examples[self.step(1)[0]]
        ]
        return {
            "total_parameters": total,
            "active_parameters": active,
            "trained_parameters": self.origin.trained,
            "method": "full" if self.settings.full else "lora",
            "computing": str(self.footing),
            "examples": examples.per_epoch,
            "tokens": examples.tokens_per_epoch,
            "mixture": [{"data": name, "share": share} for name, share in examples.shares],
            "held_out": len(self.held_out),
            "steps": self.schedule.steps,
            "lr": self.schedule.peak,
            "balance": self.balance.expert,
            "memory": self.footing.parts,
            "available_memory": self.footing.memory,
            "fits": self.footing.fits,
            "example": sample,
        }

    def _decoded(self, marked: list[int]) -> str:
        pieces = map(self.origin.tokenizer.token_bytes, unmarked(np.array(marked)).tolist())
        return b"".join(pieces).decode(errors="replace")

    def _balance(self) -> Balance:
        s, origin = self.settings, self.origin
        config = origin.config
        own = Balance.of_checkpoint(config, origin.fields) if origin.source else Balance(0.01)
        if not config.sparse_layers or config.hashed:
            if s.bias_rate:
                raise MoekitError("This model has no routers to balance. Leave out --bias-rate.")
            return Balance()
        if s.device_balance and s.expert_parallel == 1 and s.device_groups > config.experts:
            raise MoekitError(f"There are only {config.experts} experts. Lower --device-groups.")
        bias_rate = own.bias_rate * s.full if s.bias_rate is None else s.bias_rate
        balance = Balance(
            own.expert * (not s.bias_rate) if s.balance is None else s.balance,
            s.balance_by == "sequence" if s.balance_by else own.by_sequence,
            s.device_balance,
            s.device_groups,
            s.z_loss,
            bias_rate,
        )
        if not isinstance(s, TrainSettings):
            return balance
        by_chance = own.random_second or s.architecture == "gshard"
        return replace(
            balance,
            capacity_factor=s.capacity_factor
            or CAPACITY_FACTORS.get(s.architecture, own.capacity_factor),
            random_second=by_chance if s.random_second is None else s.random_second,
        )
