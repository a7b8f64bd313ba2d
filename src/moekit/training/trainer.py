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

from moekit.model.transformer import Transformer
from moekit.ops.training.operations import Training
from moekit.parallel.spread import Spread
from moekit.training.balance import Balance, Balancer
from moekit.training.encoding import Example
from moekit.training.packing import Packed, micro_batches, tokens_of

Measures = dict[str, Tensor]


class Preference(NamedTuple):
    """DPO's β, and the reference model's log-probabilities, `[pairs, 2]`."""

    beta: float
    reference: Tensor


class Trainer:
    def __init__(
        self,
        model: Transformer,
        ops: Training,
        balance: Balance,
        micro_batch_tokens: int,
        recompute: bool = False,
        spread: Spread | None = None,
    ) -> None:
        spread = spread or Spread()
        self.model, self.ops, self.balancer = model, ops, Balancer(model, balance, spread)
        self._ranks = spread.ranks
        self._micro_batches = partial(
            micro_batches, most=micro_batch_tokens, device=ops.device, ranks=spread.ranks
        )
        model.frequencies = model.frequencies.to(ops.device)
        for layer in model.layers if recompute else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def gradients(
        self, step: Sequence[Example], preference: Preference | None = None, seed: int = 0
    ) -> Measures:
        """Add the step's gradient to the parameters'. It is the same however the step is cut up."""
        tokens, sequences = sum(map(tokens_of, step)), sum(map(len, step))
        sums: Measures = defaultdict(lambda: torch.zeros((), device=self.ops.device))
        seeds = np.random.default_rng(seed)
        for packed in self._micro_batches(step):
            self.balancer.watch(int(seeds.integers(2**62)))
            objective, measures = self._objective(step, packed, preference)
            measures |= self.balancer.penalty(packed, tokens, sequences)
            (objective + measures.pop("penalty", 0)).backward()
            for name, value in measures.items():
                sums[name] = sums[name] + value.detach()
        self.balancer.seed = None
        return self._over_ranks(sums)

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Example], preference: Preference | None) -> Measures:
        parts = [self._objective(examples, p, preference)[1] for p in self._micro_batches(examples)]
        return self._over_ranks({n: torch.stack([p[n] for p in parts]).sum() for n in parts[0]})

    @torch.no_grad()
    def log_probabilities(self, pairs: Sequence[Example]) -> Tensor:
        """Of each pair's two answers."""
        scores = torch.zeros(len(pairs), 2, device=self.ops.device)
        for packed in self._micro_batches(pairs):
            scores[packed.examples] = self._scores(self._hidden(packed), packed)
        return self._ranks.sum(scores)

    def _over_ranks(self, measures: Measures) -> Measures:
        totals = self._ranks.sum(torch.cat([value.flatten() for value in measures.values()]))
        parts = zip(
            measures.items(), totals.split([*map(torch.numel, measures.values())]), strict=True
        )
        return {name: total.view_as(value) for (name, value), total in parts}

    def _objective(
        self, step: Sequence[Example], packed: Packed, preference: Preference | None
    ) -> tuple[Tensor, Measures]:
        """What to differentiate, and this micro-batch's share of the step's means."""
        x = self._hidden(packed)
        if preference is None:
            learned = sum(int((seq[1:] >= 0).sum()) for example in step for seq in example)
            loss, _ = self._loss(x, packed, x.new_full((len(x),), 1 / learned, dtype=torch.float32))
            return loss, {"loss": loss}

        reference = preference.reference[packed.examples].to(x.device)
        rewards = preference.beta * (self._scores(x, packed) - reference)
        margins = rewards[:, 0] - rewards[:, 1]
        measures = {"loss": -F.logsigmoid(margins), "margin": margins, "accuracy": margins > 0}
        measures |= {"chosen_reward": rewards[:, 0], "rejected_reward": rewards[:, 1]}
        means = {name: values.sum() / len(step) for name, values in measures.items()}
        if not torch.is_grad_enabled():
            return means["loss"], means
        # DPO's gradient is that of cross-entropy with these weights, so no logits need be kept.
        pull = preference.beta * (-margins).sigmoid() / len(step)
        weights = torch.stack([pull, -pull], 1).flatten()[packed.owners[packed.rows]]
        return self._loss(x, packed, weights)[0], means

    def _hidden(self, packed: Packed) -> Tensor:
        return self.ops.select(self.model.hidden(packed.batch, self.ops), packed.rows)

    def _loss(self, x: Tensor, packed: Packed, weights: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.model.config.logit_scale
        return self.ops.loss(x, self.model.output, packed.targets, weights, scale)

    @torch.no_grad()
    def _scores(self, x: Tensor, packed: Packed) -> Tensor:
        _, losses = self._loss(x, packed, x.new_zeros(len(x), dtype=torch.float32))
        members = F.one_hot(packed.owners[packed.rows], packed.sequences).float()
        return -(losses @ members).view(-1, 2)[: packed.examples.stop - packed.examples.start]
