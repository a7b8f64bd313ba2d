"""The token permutation for grouped matmuls, at sizes where the padding exceeds one tile."""

import torch

from moekit.ops.autograd.expert_groups import PaddedExpertGroups


def test_every_choice_has_a_row_of_its_expert():
    counts = torch.tensor([0, 1, 511, 513, 1025, 4097])
    order = torch.randperm(int(counts.sum()), generator=torch.Generator().manual_seed(0))
    ids = torch.arange(len(counts)).repeat_interleave(counts)[order, None]
    groups = PaddedExpertGroups.from_expert_ids(ids, len(counts), 16, exact=True)
    assert groups.rows_per_expert == [0, 16, 512, 544, 1088, 4352]
    assert torch.equal(groups.tile_expert_ids[groups.choice_rows // 16].long(), ids)
    assert groups.sorted_token_indices[groups.choice_rows[:, 0]].tolist() == list(range(len(ids)))
