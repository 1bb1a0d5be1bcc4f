"""Train an autoencoder with a VQ bottleneck on the 4 x 4 patches of a photograph. Needs scikit-image."""

import skimage.data
import torch
import torch.nn.functional as F
from torch import nn

import lasar_kernels as lk

CODES = 256

torch.manual_seed(0)
image = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1) / 127.5 - 1
patches = F.unfold(image, kernel_size=4, stride=4).T  # [16384,48]

encoder, decoder = nn.Linear(48, 16), nn.Linear(16, 48)
quantizer = lk.nn.VectorQuantizer(16, CODES)  # Its codes start from the first batch, and restart if they die.
model = nn.ModuleList([encoder, quantizer, decoder])
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for _ in range(300):
    batch = patches[torch.randint(len(patches), (1024,))]
    quantized, _, vq_loss = quantizer(encoder(batch))
    optimizer.zero_grad()
    (F.mse_loss(decoder(quantized), batch) + vq_loss).backward()
    optimizer.step()

model.eval()
with torch.no_grad():
    quantized, indices, _ = quantizer(encoder(patches))
    psnr = 10 * torch.log10(4 / F.mse_loss(decoder(quantized), patches))
used = len(indices.unique())
print(f"one byte a patch: {psnr:.1f} dB, with {used} of {CODES} codes in use")
assert psnr > 20 and used > 0.9 * CODES
