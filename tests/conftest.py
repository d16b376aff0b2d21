import os

import pytest
import torch

os.environ["OMP_NUM_THREADS"] = "1"  # pytest-xdist runs one process per core
torch.set_num_threads(1)
pytest.register_assert_rewrite("helpers", "parity")


@pytest.fixture
def float64(monkeypatch):
    """Compute in float64. In float32, rounding can change the max pool's argmax between equivalent computations."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
