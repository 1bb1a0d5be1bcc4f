"""Benchmarks of the kernels and the model. docs/performance.md has the commands and the method."""

import os

# A run of our AVX2 path holds the baselines to AVX2 too. Their libraries read these once, as they load.
if os.environ.get("LASAR_ISA") == "avx2":
    os.environ.update(
        ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2", FAISS_SIMD_LEVEL="AVX2"
    )
