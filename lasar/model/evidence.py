"""A question's words look up their evidence in episodic memory, before the reasoner reads them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lasar.model.config import Grid
from lasar.model.memory import normalize

SHORT_EPISODE = 12  # steps; keeps the first few frames from being spread over the whole scale of time
COORDINATE_SCALE = 0.15  # of the weights that read when and where: as loud at the start as a word's embedding


class Evidence(nn.Module):
    """What each word finds by attention in the recalled frames, and what it finds in the current one.

    "sofa" then carries the sofa's looks, when it was seen and where in the frame. A recalled cell costs one dot product
    a word and not a token of the reasoner, so a small model can afford to recall many frames in full.
    """

    def __init__(self, vocabulary: int, width: int, reasoner_width: int, grid: Grid) -> None:
        super().__init__()
        self.key_width, self.cell_width, self.grid = width, width + reasoner_width, grid
        # A word's query, then its threshold: where no cell scores above that, the word finds nothing.
        self.queries = nn.Embedding(vocabulary, width + 1)
        self.looks = nn.Linear(2 * self.cell_width, reasoner_width, bias=False)
        self.coordinates = nn.Linear(8, reasoner_width, bias=False)
        nn.init.normal_(self.queries.weight, std=0.02)
        nn.init.normal_(self.coordinates.weight, std=COORDINATE_SCALE)

    def cells(self, semantic: Tensor, tokens: Tensor) -> Tensor:
        """What is kept of frames: [F,N,width] and [F,N,reasoner width] to [F,N,`cell_width`].

        The frozen encoder's features are the keys. Keys that trained would drift away from the words' queries.
        """
        return torch.cat([normalize(semantic.float()), tokens], dim=2)

    def forward(self, ids: Tensor, frames: Tensor, steps: Tensor, exists: Tensor) -> Tensor:
        """What words `ids` [Q,L] find, as [Q,L,reasoner width].

        `frames` [Q,1+R,N,`cell_width`], seen at `steps` [Q,1+R], are the current one and then those recalled, of which
        `exists` [Q,R] are real.
        """
        queries, thresholds = self.queries(ids).split([self.key_width, 1], dim=2)
        cells, count = frames.flatten(1, 2), frames.shape[2]
        visible = F.pad(exists, (1, 0), value=True).repeat_interleave(count, dim=1)[:, None]
        current = torch.arange(cells.shape[1], device=cells.device) < count
        scores = queries @ cells.detach()[..., : self.key_width].mT
        scores = torch.stack([scores.where(visible, -torch.inf), scores.where(current, -torch.inf)], dim=2)
        weights = torch.cat([thresholds[:, :, None].expand(-1, -1, 2, -1), scores], dim=3).softmax(3)[..., 1:]

        looks, own = ((weights.flatten(1, 2) @ part).reshape(*ids.shape, -1) for part in (cells, self._locate(steps)))
        # With the coordinates that earlier words found, "A left of B" differs from "B left of A" from the start.
        return self.looks(looks) + self.coordinates(torch.cat([own, own.cumsum(1) - own], dim=2))

    def _locate(self, steps: Tensor) -> Tensor:
        """When in the episode so far, and where across its frame, each cell was seen: [Q,cells,2], centred on 0."""
        rows, columns = self.grid
        now = steps[:, :1]
        when = 3 * (steps - now / 2) / (now + SHORT_EPISODE)
        where = torch.linspace(-2, 2, columns, device=steps.device).repeat(rows)
        return torch.stack(torch.broadcast_tensors(when[..., None], where), dim=3).flatten(1, 2)
