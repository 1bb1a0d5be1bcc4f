"""Train a query encoder against a frozen bank of documents, with negatives mined from the model's own mistakes.

The toy documents come in tight topics, so negatives from the batch alone seldom teach it to tell neighbours apart.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lasar_kernels as lk

DOCUMENTS, TOPICS, DIM, BATCH = 4000, 400, 32, 32

torch.manual_seed(0)
topics = F.pad(torch.randn(TOPICS, DIM // 2), (0, DIM // 2))
bank = F.normalize(topics.repeat(DOCUMENTS // TOPICS, 1) + 0.15 * torch.randn(DOCUMENTS, DIM), dim=-1)
language = torch.linalg.qr(torch.randn(DIM, DIM)).Q


def queries_for(documents: Tensor) -> Tensor:
    return (bank[documents] + 0.01 * torch.randn(len(documents), DIM)) @ language


def recall_after_training(hard_negatives: int) -> float:
    encoder = nn.Linear(DIM, DIM)
    optimizer = torch.optim.Adam(encoder.parameters(), lr=1e-2)
    for _ in range(300):
        positives = torch.randint(DOCUMENTS, (BATCH,))
        anchors = encoder(queries_for(positives))
        mined = (anchors.detach() @ bank.T).topk(hard_negatives).indices  # Or ask a search index.
        negatives = mined.where(mined != positives[:, None], -1)  # −1 is "none".
        # The bank's rows are read where they are, and it costs no gradient.
        loss = lk.hard_negative_info_nce(anchors, bank, positives, negatives, temperature=0.05, in_batch=True)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    tested = torch.randint(DOCUMENTS, (1000,))
    with torch.no_grad():
        found = lk.nearest_code(F.normalize(encoder(queries_for(tested)), dim=-1), bank)
    return (found == tested).float().mean().item()


in_batch_only, with_hard = recall_after_training(0), recall_after_training(16)
print(f"recall@1: {in_batch_only:.0%} with in-batch negatives, {with_hard:.0%} with 16 hard ones too")
assert with_hard > in_batch_only
