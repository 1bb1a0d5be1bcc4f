"""Give any per-frame encoder a memory of constant size: train on short clips, then stream for far longer.

The toy task is to name the colour of a patch that flashed once, in some earlier frame.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lasar_kernels as lk


class VideoModel(nn.Module):
    def __init__(self, dim: int = 32) -> None:
        super().__init__()
        self.encoder = nn.Conv2d(3, dim, kernel_size=4, stride=4)  # Or any network that gives tokens for a frame.
        self.memory = lk.nn.AttentionPool(dim, heads=4)
        self.classifier = nn.Linear(dim, 3)

    def forward(self, video: Tensor, state: lk.PoolState | None = None) -> tuple[Tensor, lk.PoolState]:
        tokens = self.encoder(video.flatten(0, 1)).relu().flatten(2).mT.unflatten(0, video.shape[:2])  # [B,T,N,D]
        memory, state = self.memory(tokens, state=state)  # [B,T,D]; frame t has seen frames 0..t
        return self.classifier(memory), state


def clips(count: int, frames: int) -> tuple[Tensor, Tensor]:
    video, colours = torch.randn(count, frames, 3, 8, 8) * 0.3, torch.randint(3, (count,))
    video[torch.arange(count), torch.randint(8, (count,)), colours, :4, :4] += 2
    return video, colours


torch.manual_seed(0)
model = VideoModel()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(100):
    video, colours = clips(32, frames=8)
    optimizer.zero_grad()
    F.cross_entropy(model(video)[0][:, -1], colours).backward()
    optimizer.step()

video, colours = clips(64, frames=200)
state = None
with torch.inference_mode():
    for frame in video.split(1, dim=1):
        logits, state = model(frame, state)  # With many environments, `state = state.reset(done)` ends episodes.
accuracy = (logits[:, 0].argmax(-1) == colours).float().mean()
print(f"trained on 8 frames; accuracy after 200: {accuracy:.0%} (chance is 33%)")
assert accuracy > 0.9
