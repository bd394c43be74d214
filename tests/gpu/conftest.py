import pytest
import torch


@pytest.fixture(autouse=True)
def on_cuda(fresh_state):
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    with torch.device("cuda"):
        yield
    torch.cuda.empty_cache()
