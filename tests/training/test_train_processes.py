import os
import subprocess
import sys
from pathlib import Path

import pytest
from model.small_model import small_model, streamed_logits
from small_run import PINNED_CHECKPOINT, settings, write_store
from torch.testing import assert_close

from lasar.model import load_model, save_model
from lasar.training.processes import Processes
from lasar.training.run import train

HERE = Path(__file__).parent
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def test_two_processes_train_as_one_does_under_ddp_and_fsdp2(tmp_path):
    store = write_store(tmp_path / "store")
    save_model(small_model(), tmp_path / "start")
    started = load_model(PINNED_CHECKPOINT, trainable=True)
    started.memory.atlas.set_codes(started.memory.atlas.codes)  # or each process would start some from its own frames
    save_model(started, tmp_path / "started")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    paths = os.pathsep.join(map(str, (HERE.parent, HERE.parents[1])))
    job = subprocess.run(
        [*launch, "--nproc-per-node=2", HERE / "two_processes.py", tmp_path],
        env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert job.returncode == 0, job.stderr

    trained, start = (load_model(tmp_path / name).reasoner.lm.lm_head.weight for name in ("fsdp/checkpoint", "start"))
    assert 0.005 < (trained - start).abs().max() < 0.05
    assert (tmp_path / "stopped" / "snapshots" / "000003").is_dir()
    config = settings("batch_size=4", start=tmp_path / "started")
    resumed, alone = (train([store], tmp_path / name, config) for name in ("stopped", "alone"))
    # Not the weights: a key's bias has no true gradient, so Adam makes steps of its rounding errors.
    assert_close(streamed_logits(load_model(resumed)), streamed_logits(load_model(alone)), rtol=0, atol=1e-4)


def test_accelerates_own_sharding_is_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(ValueError, match="set fsdp=true"):
        Processes("cpu")
