"""A model's losses, their gradients, and the optimiser's step."""

from collections import defaultdict
from collections.abc import Sequence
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
from moekit.training.packing import PackedBatch, count_tokens, iter_micro_batches

MetricTensors = dict[str, Tensor]


class DpoInputs(NamedTuple):
    """DPO's β, and the reference model's log-probabilities, `[pairs, 2]`."""

    beta: float
    reference_logprobs: Tensor


class LossComputer:
    def __init__(
        self,
        model: Transformer,
        ops: TrainingOps,
        balance: AuxLossConfig,
        micro_batch_tokens: int,
        recompute: bool = False,
        spread: SingleDevice | None = None,
    ) -> None:
        spread = spread or SingleDevice()
        self.model, self.ops, self.load_balancer = model, ops, LoadBalancer(model, balance, spread)
        self._ranks = spread.dist_context
        self._micro_batches = partial(
            iter_micro_batches,
            max_tokens=micro_batch_tokens,
            device=ops.device,
            ranks=spread.dist_context,
        )
        model.inv_freq = model.inv_freq.to(ops.device)
        for layer in model.layers if recompute else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def forward_backward(
        self, step: Sequence[Example], preference: DpoInputs | None = None, seed: int = 0
    ) -> MetricTensors:
        """Add the step's gradient to the parameters'. It is the same however the step is cut up."""
        tokens, sequences = sum(map(count_tokens, step)), sum(map(len, step))
        sums: MetricTensors = defaultdict(lambda: torch.zeros((), device=self.ops.device))
        seeds = np.random.default_rng(seed)
        for packed in self._micro_batches(step):
            self.load_balancer.start_recording(int(seeds.integers(2**62)))
            objective, measures = self._objective(step, packed, preference)
            measures |= self.load_balancer.compute_aux_losses(packed, tokens, sequences)
            (objective + measures.pop("penalty", 0)).backward()
            for name, value in measures.items():
                sums[name] = sums[name] + value.detach()
        self.load_balancer.token_drop_seed = None
        return self._over_ranks(sums)

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Example], preference: DpoInputs | None) -> MetricTensors:
        parts = [self._objective(examples, p, preference)[1] for p in self._micro_batches(examples)]
        return self._over_ranks({n: torch.stack([p[n] for p in parts]).sum() for n in parts[0]})

    @torch.no_grad()
    def compute_logprobs(self, pairs: Sequence[Example]) -> Tensor:
        """Of each pair's two answers."""
        scores = torch.zeros(len(pairs), 2, device=self.ops.device)
        for packed in self._micro_batches(pairs):
            scores[packed.example_slice] = self._scores(self._hidden(packed), packed)
        return self._ranks.all_reduce(scores)

    def _over_ranks(self, measures: MetricTensors) -> MetricTensors:
        totals = self._ranks.all_reduce(torch.cat([value.flatten() for value in measures.values()]))
        parts = zip(
            measures.items(), totals.split([*map(torch.numel, measures.values())]), strict=True
        )
        return {name: total.view_as(value) for (name, value), total in parts}

    def _objective(
        self, step: Sequence[Example], packed: PackedBatch, preference: DpoInputs | None
    ) -> tuple[Tensor, MetricTensors]:
        """What to differentiate, and this micro-batch's share of the step's means."""
        x = self._hidden(packed)
        if preference is None:
            learned = sum(int((seq[1:] >= 0).sum()) for example in step for seq in example)
            loss, _ = self._loss(x, packed, x.new_full((len(x),), 1 / learned, dtype=torch.float32))
            return loss, {"loss": loss}

        reference = preference.reference_logprobs[packed.example_slice].to(x.device)
        rewards = preference.beta * (self._scores(x, packed) - reference)
        margins = rewards[:, 0] - rewards[:, 1]
        measures = {"loss": -F.logsigmoid(margins), "margin": margins, "accuracy": margins > 0}
        measures |= {"chosen_reward": rewards[:, 0], "rejected_reward": rewards[:, 1]}
        means = {name: values.sum() / len(step) for name, values in measures.items()}
        if not torch.is_grad_enabled():
            return means["loss"], means
        # DPO's gradient is that of cross-entropy with these weights, so no logits need be kept.
        pull = preference.beta * (-margins).sigmoid() / len(step)
        weights = torch.stack([pull, -pull], 1).flatten()[packed.sequence_ids[packed.loss_indices]]
        return self._loss(x, packed, weights)[0], means

    def _hidden(self, packed: PackedBatch) -> Tensor:
        return self.ops.select_rows(
            self.model.hidden_states(packed.batch, self.ops), packed.loss_indices
        )

    def _loss(self, x: Tensor, packed: PackedBatch, weights: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.model.config.logit_scale
        return self.ops.linear_cross_entropy(
            x, self.model.lm_head_weight, packed.labels, weights, scale
        )

    @torch.no_grad()
    def _scores(self, x: Tensor, packed: PackedBatch) -> Tensor:
        _, losses = self._loss(x, packed, x.new_zeros(len(x), dtype=torch.float32))
        members = F.one_hot(packed.sequence_ids[packed.loss_indices], packed.num_sequences).float()
        return -(losses @ members).view(-1, 2)[
            : packed.example_slice.stop - packed.example_slice.start
        ]
