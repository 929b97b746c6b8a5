import os
import re
import subprocess
import sys
from pathlib import Path

from examples import own_pytorch_model


def test_qr_and_the_adapter_train_in_a_plain_pytorch_model():
    start, base, new_adapter, adapted = own_pytorch_model.main()
    assert start > base == new_adapter > adapted


def test_qr_and_the_adapter_train_in_a_sharded_torchrec_model():
    example = Path(own_pytorch_model.__file__).with_name("own_torchrec_model.py")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*torchrun, example], capture_output=True, text=True, timeout=240, env=env)
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", done.stdout).groups())
    assert last < first / 2
