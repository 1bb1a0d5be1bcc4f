"""Benchmarks of the kernels and the model. docs/performance.md has the commands and the method."""

import os
import tempfile
from pathlib import Path

# A run of our AVX2 path holds the baselines to AVX2 too. Their libraries read these once, as they load.
if os.environ.get("LASAR_ISA") == "avx2":
    os.environ.update(
        ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2", FAISS_SIMD_LEVEL="AVX2"
    )
    # Inductor would otherwise reuse code that it generated for wider vectors, which gives wrong results.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(tempfile.gettempdir(), f"torchinductor_avx2_{os.getuid()}"))
