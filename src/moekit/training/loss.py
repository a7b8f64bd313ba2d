"""The forward and backward passes of a step: cross-entropy or DPO, plus the auxiliary losses.

Gradient accumulation over micro-batches and activation checkpointing are both done here.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moekit.distributed.single_device import SingleDevice
from moekit.model.transformer import Transformer
from moekit.ops.autograd.base import TrainingOps
from moekit.training.encoding import Example
from moekit.training.load_balancing import AuxLossConfig, LoadBalancer
from moekit.training.packing import PackedBatch, count_labels, count_tokens, iter_micro_batches

MetricTensors = dict[str, Tensor]


class DpoInputs(NamedTuple):
    """What the DPO loss needs besides the preference pairs."""

    beta: float
    reference_logprobs: Tensor  # [pairs, 2]: the reference model's, chosen and then rejected


class LossComputer:
    """Computes a model's losses and gradients on a batch, one micro-batch at a time.

    `recompute` turns on activation checkpointing for each layer.
    """

    def __init__(
        self,
        model: Transformer,
        ops: TrainingOps,
        aux_loss_config: AuxLossConfig,
        micro_batch_tokens: int,
        recompute: bool = False,
        strategy: SingleDevice | None = None,
    ) -> None:
        strategy = strategy or SingleDevice()
        self.model = model
        self.ops = ops
        self.load_balancer = LoadBalancer(model, aux_loss_config, strategy)
        self._micro_batch_tokens = micro_batch_tokens
        self._dist_context = strategy.dist_context
        model.inv_freq = model.inv_freq.to(ops.device)
        if recompute:
            for layer in model.layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def forward_backward(
        self, examples: Sequence[Example], dpo_inputs: DpoInputs | None = None, seed: int = 0
    ) -> MetricTensors:
        """Add a batch's gradient to the parameters' gradients, and return its metrics.

        This uses gradient accumulation. Each micro-batch's loss is normalised by the whole batch's
        size, so the result does not depend on the split, unless load balancing or token dropping
        works over each micro-batch. The seed is for token dropping.
        """
        num_tokens = sum(map(count_tokens, examples))
        num_sequences = sum(map(len, examples))
        totals: MetricTensors = defaultdict(lambda: torch.zeros((), device=self.ops.device))
        rng = np.random.default_rng(seed)
        for packed in self._iter_micro_batches(examples):
            self.load_balancer.start_recording(int(rng.integers(2**62)))
            loss, metrics = self._compute_loss(examples, packed, dpo_inputs)
            metrics |= self.load_balancer.compute_aux_losses(packed, num_tokens, num_sequences)
            (loss + metrics.pop("aux_loss", 0)).backward()
            for name, value in metrics.items():
                totals[name] = totals[name] + value.detach()
        self.load_balancer.token_drop_seed = None
        return self._all_reduce_metrics(totals)

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Example], dpo_inputs: DpoInputs | None) -> MetricTensors:
        """Return the metrics of these examples, with no auxiliary loss and no token dropping."""
        values_by_name = defaultdict(list)
        for packed in self._iter_micro_batches(examples):
            _, metrics = self._compute_loss(examples, packed, dpo_inputs)
            for name, value in metrics.items():
                values_by_name[name].append(value)
        totals = {name: torch.stack(values).sum() for name, values in values_by_name.items()}
        return self._all_reduce_metrics(totals)

    @torch.no_grad()
    def compute_logprobs(self, pairs: Sequence[Example]) -> Tensor:
        """Return the logprobs of each pair's chosen and rejected answers, as `[pairs, 2]`."""
        logprobs = torch.zeros(len(pairs), 2, device=self.ops.device)
        for packed in self._iter_micro_batches(pairs):
            hidden = self._compute_hidden_states(packed)
            logprobs[packed.example_slice] = self._compute_pair_logprobs(hidden, packed)
        return self._dist_context.all_reduce(logprobs)

    def _iter_micro_batches(self, examples: Sequence[Example]) -> Iterator[PackedBatch]:
        return iter_micro_batches(
            examples, self._micro_batch_tokens, self.ops.device, self._dist_context
        )

    def _all_reduce_metrics(self, metrics: MetricTensors) -> MetricTensors:
        """Sum all metrics over the ranks in one all-reduce."""
        flat = torch.cat([value.flatten() for value in metrics.values()])
        sizes = [value.numel() for value in metrics.values()]
        totals = self._dist_context.all_reduce(flat).split(sizes)
        return {
            name: total.view_as(value)
            for (name, value), total in zip(metrics.items(), totals, strict=True)
        }

    def _compute_loss(
        self, examples: Sequence[Example], packed: PackedBatch, dpo_inputs: DpoInputs | None
    ) -> tuple[Tensor, MetricTensors]:
        """Return what to differentiate, and this micro-batch's part of the batch's mean metrics."""
        hidden = self._compute_hidden_states(packed)
        if dpo_inputs is not None:
            return self._compute_dpo_loss(hidden, packed, dpo_inputs, num_pairs=len(examples))
        num_labels = sum(map(count_labels, examples))
        token_weights = hidden.new_full((len(hidden),), 1 / num_labels, dtype=torch.float32)
        loss, _ = self._cross_entropy(hidden, packed, token_weights)
        return loss, {"loss": loss}

    def _compute_dpo_loss(
        self, hidden: Tensor, packed: PackedBatch, dpo_inputs: DpoInputs, num_pairs: int
    ) -> tuple[Tensor, MetricTensors]:
        reference = dpo_inputs.reference_logprobs[packed.example_slice].to(hidden.device)
        rewards = dpo_inputs.beta * (self._compute_pair_logprobs(hidden, packed) - reference)
        chosen_rewards, rejected_rewards = rewards.unbind(1)
        margins = chosen_rewards - rejected_rewards
        pair_metrics = {
            "loss": -F.logsigmoid(margins),
            "margin": margins,
            "accuracy": margins > 0,
            "chosen_reward": chosen_rewards,
            "rejected_reward": rejected_rewards,
        }
        metrics = {name: values.sum() / num_pairs for name, values in pair_metrics.items()}
        if not torch.is_grad_enabled():
            return metrics["loss"], metrics

        # DPO's gradient is that of cross-entropy with these weights, so no logits need be kept.
        pair_weights = dpo_inputs.beta * (-margins).sigmoid() / num_pairs
        sequence_weights = torch.stack([pair_weights, -pair_weights], 1).flatten()
        token_weights = sequence_weights[packed.sequence_ids[packed.loss_indices]]
        surrogate_loss, _ = self._cross_entropy(hidden, packed, token_weights)
        return surrogate_loss, metrics

    def _compute_hidden_states(self, packed: PackedBatch) -> Tensor:
        """Return the final hidden states of the tokens that have a label."""
        hidden = self.model.hidden_states(packed.batch, self.ops)
        return self.ops.select_rows(hidden, packed.loss_indices)

    def _cross_entropy(
        self, hidden: Tensor, packed: PackedBatch, token_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        logit_scale = self.model.config.logit_scale
        return self.ops.linear_cross_entropy(
            hidden, self.model.lm_head_weight, packed.labels, token_weights, logit_scale
        )

    @torch.no_grad()
    def _compute_pair_logprobs(self, hidden: Tensor, packed: PackedBatch) -> Tensor:
        zero_weights = hidden.new_zeros(len(hidden), dtype=torch.float32)
        _, token_losses = self._cross_entropy(hidden, packed, zero_weights)
        sequence_ids = packed.sequence_ids[packed.loss_indices]
        sequence_mask = F.one_hot(sequence_ids, packed.num_sequences).float()
        # The example slice leaves out a dummy pair.
        num_pairs = packed.example_slice.stop - packed.example_slice.start
        return -(token_losses @ sequence_mask).view(-1, 2)[:num_pairs]
