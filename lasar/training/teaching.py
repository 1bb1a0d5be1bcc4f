"""Teaching `tiny`'s two encoders from the renderer's labels, in place of the big presets' pretraining."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lasar.mindcraft import Episode
from lasar.model import Lasar
from lasar.training.optimizer import Optimizer
from lasar.worlds import CATEGORY_CLASSES, COLOUR_CLASSES, ROOM_CLASSES

CLASS_COUNTS = (len(CATEGORY_CLASSES), len(COLOUR_CLASSES), len(ROOM_CLASSES))
BACKGROUND_PIXELS = 2  # "none" counts as this many pixels in every strip, so that any larger object outweighs it
FRAME_STRIDE = 3  # neighbouring frames are much alike
DEPTH_PATCH = (8, 2)  # rows and columns of depth that each strip predicts


class Pictures(NamedTuple):
    """Frames, cut into vertical strips, and what each strip shows."""

    frames: Tensor  # uint8 [F,H,W,3]
    classes: Tensor  # [F, strips, categories + colours + rooms], three distributions
    log_depth: Tensor  # [F, strips, cells of DEPTH_PATCH]


def label_pictures(episode: Episode, strips: int) -> Pictures:
    """Some of the frames of an episode that was generated with its labels."""
    assert episode.labels is not None
    depth, *class_maps = (torch.from_numpy(part[::FRAME_STRIDE]) for part in episode.labels)
    frames, _, width = depth.shape
    strip = torch.arange(frames)[:, None, None] * strips + torch.arange(width) * strips // width
    shares = []
    for classes, count in zip(class_maps, CLASS_COUNTS, strict=True):
        pixels = (strip * count + classes).flatten().bincount(minlength=frames * strips * count).view(-1, strips, count)
        pixels[..., 0] = BACKGROUND_PIXELS
        shares.append(F.normalize(pixels.float(), p=1, dim=2))
    rows, columns = DEPTH_PATCH
    log_depth = F.adaptive_avg_pool2d(depth.float().clamp(min=0.1).log(), (rows, columns * strips))
    return Pictures(
        torch.tensor(episode.frames[::FRAME_STRIDE]),
        torch.cat(shares, dim=2),
        log_depth.unflatten(2, (strips, columns)).transpose(1, 2).flatten(2),
    )


def teach_encoders(model: Lasar, pictures: Pictures, steps: int, batch_size: int = 64) -> Iterator[dict[str, float]]:
    """Train both encoders through linear heads, yielding each step's losses, and leave them frozen."""
    heads = (
        nn.Linear(model.semantic.width, sum(CLASS_COUNTS)),
        nn.Linear(model.geometric.width, pictures.log_depth.shape[2]),
    )
    taught = nn.ModuleList([model.semantic, model.geometric, *heads]).to(model.device).requires_grad_(True).train()
    filters = [parameter for parameter in taught.parameters() if parameter.ndim == 4]
    optimizer = Optimizer(taught, filters, steps=steps, learning_rate=1e-2)
    for _ in range(steps):
        chosen = torch.randint(len(pictures.frames), (batch_size,))
        frames, classes, log_depth = (part[chosen].to(model.device) for part in pictures)
        logits = heads[0](model.semantic(frames)).flatten(0, 1).split(CLASS_COUNTS, dim=1)
        truths = classes.flatten(0, 1).split(CLASS_COUNTS, dim=1)
        losses = dict(zip(("category", "colour", "room"), map(F.cross_entropy, logits, truths), strict=True))
        losses["depth"] = F.l1_loss(heads[1](model.geometric(frames)), log_depth)
        optimizer.step(torch.stack(list(losses.values())).sum())
        yield {name: loss.item() for name, loss in losses.items()}
    taught.requires_grad_(False).eval().zero_grad()
