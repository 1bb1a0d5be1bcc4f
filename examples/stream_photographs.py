"""Stream photographs, through pretrained SigLIP, into `AttentionPool` and `Atlas`, beside `nn.MultiheadAttention`.

Needs Transformers and scikit-image, and downloads google/siglip-base-patch16-224.
"""

import time

import skimage.data
import torch
from torch import Tensor
from transformers import AutoImageProcessor, SiglipVisionModel, logging

import lasar_kernels as lk

NAME = "google/siglip-base-patch16-224"
STEPS = 64

torch.manual_seed(0)
torch.set_grad_enabled(False)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

photographs = [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea(), skimage.data.rocket()]
logging.set_verbosity_error()  # Loading one tower lists all the weights of the other.
pixels = AutoImageProcessor.from_pretrained(NAME)(photographs, return_tensors="pt").pixel_values
tower = SiglipVisionModel.from_pretrained(NAME).to(device)
features = tower(pixels.to(device)).last_hidden_state  # [4,196,768]
frames = features[torch.arange(STEPS) % len(features)][None]  # [1,STEPS,196,768], a slide show
dim = frames.shape[-1]

# The memory takes SigLIP's own trained pooling weights, and the atlas takes its codes from the features.
pool = lk.nn.AttentionPool.from_multihead_attention(tower.head.attention, tower.head.probe)
atlas = lk.nn.Atlas(dim).to(device)
atlas.vq_loss(features)
atlas.eval()
remember, read = tower.head.attention, atlas.projections.to_multihead_attention()


def with_kernels() -> Tensor:
    state, maps = None, []
    for frame in frames.split(1, dim=1):
        memory, state = pool(frame, state=state)
        maps.append(torch.cat([memory, atlas(memory)]))
    return torch.cat(maps, 1).cpu()


def with_multihead_attention() -> Tensor:
    codes, maps = atlas.codes[None], []
    for step in range(STEPS):
        history = frames[:, : step + 1].flatten(1, 2)
        memory, _ = remember(tower.head.probe, history, history, need_weights=False)
        maps.append(torch.cat([memory, read(memory, codes, codes, need_weights=False)[0]]))
    return torch.cat(maps, 1).cpu()


print(f"{STEPS} steps of {frames.shape[2]} x {dim} tokens on {device}, {lk.backend_for(frames)} back end")
results = []
for run in (with_kernels, with_multihead_attention):
    run()  # Warm up.
    start = time.perf_counter()
    results.append(run())
    print(f"{run.__name__:25} {(time.perf_counter() - start) / STEPS * 1e3:7.2f} ms a step")

errors = (results[0] - results[1]).norm(dim=(1, 2)) / results[1].norm(dim=(1, 2))
print(f"relative difference: memory {errors[0]:.1e}, atlas read {errors[1]:.1e}")
assert errors.max() < 2e-5
