import pytest

from pumice.runtime import courier
from pumice.runtime.workspace import Policy
from pumice.vulkan import open_device

ROUTES = {
    "native": None,
    "discrete": Policy(
        direct_input=256, direct_output=256, lent_output=4096, large_input=8192, chunk=8192, piece_flops=1000
    ),
    "no-shared-memory": Policy(
        direct_input=-1, direct_output=-1, lent_output=4096, large_input=8192, chunk=8192, piece_flops=1000
    ),
}


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    """Runs a test as this device would, and as a discrete GPU would, with every threshold small."""
    if policy := ROUTES[request.param]:
        monkeypatch.setattr(Policy, "of", lambda device: policy)
        monkeypatch.setattr(open_device(), "unified", False)
        monkeypatch.setattr("pumice.runtime.copying.THREADS", 3)
        monkeypatch.setattr(courier, "_STAGING_BYTES", 1 << 16)
        courier.courier_of.cache_clear()
    yield
    courier.courier_of.cache_clear()
