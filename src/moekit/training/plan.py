"""The training plan: everything that can be decided or refused before any weights are fetched."""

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

DEFAULT_FULL_LR = {"train": 3e-5, "sft": 1e-5, "dpo": 1e-6}
DEFAULT_LORA_LR = {"train": 2e-4, "sft": 2e-4, "dpo": 5e-5}


class TrainingPlan:
    """A run's base model, dataset, schedule and memory plan, with their defaults resolved."""

    def __init__(
        self,
        task: str,
        args: TrainingArgs,
        corpora: Sequence[Corpus],
        eval_corpora: Sequence[Corpus],
        date: datetime,
        dist_context: DistributedContext,
        exact_prompts: bool = True,
    ) -> None:
        self.task = task
        self.args = args
        self.date = date
        self.dist_context = dist_context
        self.base_model = BaseModel(args, corpora)
        config = self.base_model.config
        # This refuses a model whose experts cannot be sharded over so many ranks.
        ShardSpec(Partition(0, args.expert_parallel)).shard_config(config)
        self.aux_loss_config = self._build_aux_loss_config()

        encoder = self._build_encoder(exact_prompts)
        self.dataset = TrainingDataset(
            task, encoder, corpora, eval_corpora, args.held_out, args.seed
        )
        if self.dataset.store.max_token_id >= config.vocab_size:
            raise MoekitError("The tokenizer has more tokens than the model. Use the model's own.")

        if args.steps:
            self.num_train_examples = args.steps * args.batch_size
        else:
            self.num_train_examples = math.ceil(args.epochs * self.dataset.examples_per_epoch)
        num_steps = math.ceil(self.num_train_examples / args.batch_size)
        self.lr_schedule = LrSchedule(
            name=args.schedule or ("steps" if task == "train" else "linear"),
            peak_lr=args.lr or self._get_default_lr(),
            warmup_steps=min(num_steps // 20, 2000) if args.warmup is None else args.warmup,
            num_steps=num_steps,
        )

        # By default, evaluation should take a small part of the time, even in a short run.
        self.eval_indices: list[int] = self.dataset.eval_indices.tolist()
        if not eval_corpora:
            self.eval_indices = self.eval_indices[: max(self.num_train_examples // 4, 16)]
        self.eval_every = args.eval_every or max(
            10 * len(self.eval_indices) // args.batch_size, num_steps // 20, 1
        )

        self.memory_plan = plan_train_memory(
            config,
            args,
            self.base_model.num_trainable_parameters,
            self.dataset.max_example_tokens,
            self.base_model.quantization,
            dist_context,
        )

    def get_batch_indices(self, step: int) -> list[int]:
        """Return the indices of a step's examples. Steps count from 1."""
        start = (step - 1) * self.args.batch_size
        stop = min(start + self.args.batch_size, self.num_train_examples)
        return self.dataset.get_shuffled_indices(start, stop)

    def summarize(self) -> dict[str, Any]:
        """Return the report of `--dry-run`."""
        dataset = self.dataset
        total_parameters, active_parameters = count_parameters(self.base_model.config)
        first_example = dataset[self.get_batch_indices(1)[0]]
        return {
            "total_parameters": total_parameters,
            "active_parameters": active_parameters,
            "trained_parameters": self.base_model.num_trainable_parameters,
            "method": "full" if self.args.full else "lora",
            "computing": str(self.memory_plan),
            "examples": dataset.examples_per_epoch,
            "tokens": dataset.tokens_per_epoch,
            "mixture": [
                {"data": name, "share": fraction} for name, fraction in dataset.token_fractions
            ],
            "held_out": len(self.eval_indices),
            "steps": self.lr_schedule.num_steps,
            "lr": self.lr_schedule.peak_lr,
            "balance": self.aux_loss_config.aux_loss_coef,
            "memory": self.memory_plan.bytes_by_use,
            "available_memory": self.memory_plan.available_bytes,
            "fits": self.memory_plan.fits,
            "example": [self._decode_spans(sequence) for sequence in first_example],
        }

    def _decode_spans(self, sequence: np.ndarray) -> list[dict[str, Any]]:
        """Decode a sequence as spans of text that are either trained on or masked."""
        spans = []
        for is_learned, tokens in groupby(sequence, lambda token: token >= 0):
            ids = unmask_ids(np.array(list(tokens))).tolist()
            text = b"".join(map(self.base_model.tokenizer.token_bytes, ids))
            spans.append({"learned": bool(is_learned), "text": text.decode(errors="replace")})
        return spans

    def _build_encoder(self, exact_prompts: bool) -> ExampleEncoder:
        base_model = self.base_model
        chat_format = None
        if isinstance(self.args, SftArgs) and not self.args.raw:
            chat_format = ChatFormat(base_model.tokenizer, now=self.date)
        # A stored run without `exact_prompts` ends an answer only at an EOS that a config declares.
        eos_ids = base_model.eos_ids if exact_prompts else base_model.declared_eos_ids
        return ExampleEncoder(
            ConversationEncoder(
                base_model.tokenizer, chat_format, eos_ids, base_model.max_seq_len, exact_prompts
            )
        )

    def _get_default_lr(self) -> float:
        if self.base_model.is_from_scratch:
            return min(0.5 / self.base_model.config.hidden_size, 3e-3)
        return DEFAULT_FULL_LR[self.task] if self.args.full else DEFAULT_LORA_LR[self.task]

    def _build_aux_loss_config(self) -> AuxLossConfig:
        """Take each load-balancing setting from the arguments, or else from the checkpoint."""
        args = self.args
        config = self.base_model.config
        if not config.num_moe_layers or config.hash_routing:
            if args.bias_rate:
                raise MoekitError("This model has no routers to balance. Leave out --bias-rate.")
            return AuxLossConfig()
        uses_device_groups = args.device_balance and args.expert_parallel == 1
        if uses_device_groups and args.device_groups > config.num_experts:
            raise MoekitError(
                f"There are only {config.num_experts} experts. Lower --device-groups."
            )

        defaults = AuxLossConfig(aux_loss_coef=0.01)
        if self.base_model.source:
            defaults = AuxLossConfig.from_checkpoint(config, self.base_model.config_fields)
        default_coef = 0.0 if args.bias_rate else defaults.aux_loss_coef
        default_bias_rate = defaults.bias_rate if args.full else 0.0
        aux_loss_config = AuxLossConfig(
            aux_loss_coef=default_coef if args.balance is None else args.balance,
            by_sequence=args.balance_by == "sequence" if args.balance_by else defaults.by_sequence,
            device_loss_coef=args.device_balance,
            device_groups=args.device_groups,
            z_loss_coef=args.z_loss,
            bias_rate=default_bias_rate if args.bias_rate is None else args.bias_rate,
        )
        if not isinstance(args, PretrainArgs):
            return aux_loss_config  # Only pre-training uses token dropping.

        default_capacity = CAPACITY_FACTORS.get(args.architecture, defaults.capacity_factor)
        random_second = args.random_second
        if random_second is None:
            random_second = defaults.random_second or args.architecture == "gshard"
        return replace(
            aux_loss_config,
            capacity_factor=args.capacity_factor or default_capacity,
            random_second=random_second,
        )
