"""InfoNCE losses on cosine similarity, and the sampler of hard negatives."""
