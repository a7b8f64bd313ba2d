"""All that can be settled or refused before any weights are fetched."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from typing import Any

import numpy as np

from moekit.distributed.group import DistributedContext
from moekit.distributed.sharding import Partition, ShardSpec
from moekit.errors import MoekitError
from moekit.model.transformer import count_parameters
from moekit.text.chat import ChatFormat
from moekit.training.architectures import CAPACITY_FACTORS
from moekit.training.args import PretrainArgs, SftArgs, TrainingArgs
from moekit.training.base_model import BaseModel
from moekit.training.conversations import ConversationEncoder, unmask_ids
from moekit.training.dataset import Corpus, TrainingDataset
from moekit.training.encoding import ExampleEncoder
from moekit.training.load_balancing import AuxLossConfig
from moekit.training.memory import plan_train_memory
from moekit.training.optimizer import LrSchedule

NEW_RATE = 0.5
"""Over the width, this is a new model's learning rate."""

FULL_RATES = {"train": 3e-5, "sft": 1e-5, "dpo": 1e-6}
LORA_RATES = {"train": 2e-4, "sft": 2e-4, "dpo": 5e-5}


class TrainingPlan:
    def __init__(
        self,
        task: str,
        settings: TrainingArgs,
        corpora: Sequence[Corpus],
        for_evaluation: Sequence[Corpus],
        date: datetime,
        ranks: DistributedContext,
        exact_prompts: bool = True,
    ) -> None:
        self.task, self.args, self.date, s = task, settings, date, settings
        self.base_model = origin = BaseModel(s, corpora)
        self.dist_context = ranks
        ShardSpec(Partition(0, s.expert_parallel)).shard_config(
            origin.config
        )  # refuses what cannot be dealt
        self.aux_loss_config = self._balance()
        is_chat = isinstance(s, SftArgs) and not s.raw
        chat = ChatFormat(origin.tokenizer, now=date) if is_chat else None
        # Runs from before `exact_prompts` also ended an answer only at an EOS that a config states.
        ends = origin.eos_ids if exact_prompts else origin.stated_eos_ids
        encoder = ExampleEncoder(
            ConversationEncoder(origin.tokenizer, chat, ends, origin.max_seq_len, exact_prompts)
        )
        self.dataset = examples = TrainingDataset(
            task, encoder, corpora, for_evaluation, s.held_out, s.seed
        )
        if examples.store.max_token_id >= origin.config.vocab_size:
            raise MoekitError("The tokenizer has more tokens than the model. Use the model's own.")

        self.num_train_examples = (
            s.steps * s.batch_size if s.steps else math.ceil(s.epochs * examples.examples_per_epoch)
        )
        steps = math.ceil(self.num_train_examples / s.batch_size)
        rate = (FULL_RATES if s.full else LORA_RATES)[task]
        self.lr_schedule = LrSchedule(
            s.schedule or ("steps" if task == "train" else "linear"),
            s.lr
            or (
                min(NEW_RATE / origin.config.hidden_size, 3e-3) if origin.is_from_scratch else rate
            ),
            min(steps // 20, 2000) if s.warmup is None else s.warmup,
            steps,
        )
        # Scoring what was held out should stay a small part of even a short run.
        scored = (
            len(examples.eval_indices) if for_evaluation else max(self.num_train_examples // 4, 16)
        )
        self.eval_indices: list[int] = examples.eval_indices[:scored].tolist()
        self.eval_every = s.eval_every or max(
            10 * len(self.eval_indices) // s.batch_size, steps // 20, 1
        )
        self.memory_plan = plan_train_memory(
            origin.config,
            s,
            origin.num_trainable_parameters,
            examples.max_example_tokens,
            origin.quantization,
            ranks,
        )

    def get_batch_indices(self, number: int) -> list[int]:
        """The indices of a step's examples. Steps count from 1."""
        size = self.args.batch_size
        return self.dataset.get_shuffled_indices(
            (number - 1) * size, min(number * size, self.num_train_examples)
        )

    def summarize(self) -> dict[str, Any]:
        examples, (total, active) = self.dataset, count_parameters(self.base_model.config)
        sample = [
            [
                {"learned": bool(learned), "text": self._decoded([*run])}
                for learned, run in groupby(sequence, lambda token: token >= 0)
            ]
            for sequence in examples[self.get_batch_indices(1)[0]]
        ]
        return {
            "total_parameters": total,
            "active_parameters": active,
            "trained_parameters": self.base_model.num_trainable_parameters,
            "method": "full" if self.args.full else "lora",
            "computing": str(self.memory_plan),
            "examples": examples.examples_per_epoch,
            "tokens": examples.tokens_per_epoch,
            "mixture": [{"data": name, "share": share} for name, share in examples.token_fractions],
            "held_out": len(self.eval_indices),
            "steps": self.lr_schedule.num_steps,
            "lr": self.lr_schedule.peak_lr,
            "balance": self.aux_loss_config.aux_loss_coef,
            "memory": self.memory_plan.bytes_by_use,
            "available_memory": self.memory_plan.available_bytes,
            "fits": self.memory_plan.fits,
            "example": sample,
        }

    def _decoded(self, marked: list[int]) -> str:
        pieces = map(self.base_model.tokenizer.token_bytes, unmask_ids(np.array(marked)).tolist())
        return b"".join(pieces).decode(errors="replace")

    def _balance(self) -> AuxLossConfig:
        s, origin = self.args, self.base_model
        config = origin.config
        own = (
            AuxLossConfig.from_checkpoint(config, origin.config_fields)
            if origin.source
            else AuxLossConfig(0.01)
        )
        if not config.num_moe_layers or config.hash_routing:
            if s.bias_rate:
                raise MoekitError("This model has no routers to balance. Leave out --bias-rate.")
            return AuxLossConfig()
        if s.device_balance and s.expert_parallel == 1 and s.device_groups > config.num_experts:
            raise MoekitError(
                f"There are only {config.num_experts} experts. Lower --device-groups."
            )
        bias_rate = own.bias_rate * s.full if s.bias_rate is None else s.bias_rate
        balance = AuxLossConfig(
            own.aux_loss_coef * (not s.bias_rate) if s.balance is None else s.balance,
            s.balance_by == "sequence" if s.balance_by else own.by_sequence,
            s.device_balance,
            s.device_groups,
            s.z_loss,
            bias_rate,
        )
        if not isinstance(s, PretrainArgs):
            return balance
        by_chance = own.random_second or s.architecture == "gshard"
        return replace(
            balance,
            capacity_factor=s.capacity_factor
            or CAPACITY_FACTORS.get(s.architecture, own.capacity_factor),
            random_second=by_chance if s.random_second is None else s.random_second,
        )
