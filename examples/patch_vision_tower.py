"""Give a pretrained SigLIP tower a faster pooling head, in one line.

Needs Transformers and scikit-image, and downloads google/siglip-base-patch16-224.
"""

import skimage.data
import torch
from torch.utils.benchmark import Timer
from transformers import AutoImageProcessor, SiglipVisionModel, logging

import lasar_kernels as lk

NAME = "google/siglip-base-patch16-224"

torch.set_grad_enabled(False)
logging.set_verbosity_error()  # Loading one tower lists all the weights of the other.
pixels = AutoImageProcessor.from_pretrained(NAME)(skimage.data.astronaut(), return_tensors="pt").pixel_values
model = SiglipVisionModel.from_pretrained(NAME)
before = model(pixels)


def head_milliseconds() -> float:
    names = {"head": model.head, "tokens": before.last_hidden_state.repeat(32, 1, 1)}
    return Timer("head(tokens)", globals=names, num_threads=torch.get_num_threads()).timeit(5).median * 1e3


original = head_milliseconds()
print("swapped:", lk.patch(model))
print(f"the head, for 32 images: {original:.1f} ms before, {head_milliseconds():.1f} ms after")

torch.testing.assert_close(model(pixels).pooler_output, before.pooler_output, rtol=1e-4, atol=1e-4)
print("the embedding is unchanged")
