import gc
import shutil
import signal
import socketserver
import threading

import psutil
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("helpers")

import macos_imitation  # noqa: E402 (it imports helpers)

from nestguard.ledger.database import Ledger  # noqa: E402

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "fuzz", settings.get_profile("quick"), derandomize=False, max_examples=20_000
)
settings.load_profile("quick")

gc.set_threshold(50_000)

# A shell starts a background job with SIGINT ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # Else each full collection walks all that the tests have imported.
    gc.freeze()


def pytest_generate_tests(metafunc):
    listed = macos_imitation.TWICE.get(metafunc.definition.path.name, ())
    if psutil.LINUX and metafunc.function.__name__ in listed:
        metafunc.parametrize("system", ["linux", "macos"], indirect=True)


@pytest.fixture(scope="session")
def empty_ledger(tmp_path_factory):
    with Ledger(str(tmp_path_factory.mktemp("empty"))) as ledger:
        return ledger.path


@pytest.fixture
def offline(offline, empty_ledger, request):
    """With a ledger, since making one takes a fifth of a short test's time."""
    if not request.node.get_closest_marker("no_ledger"):
        offline.state.mkdir(0o700)
        shutil.copy(empty_ledger, offline.state)
    return offline


@pytest.fixture(autouse=True)
def system(request):
    if getattr(request, "param", None) == "macos":
        request.getfixturevalue("macos")


@pytest.fixture
def macos(offline):
    with pytest.MonkeyPatch.context() as patch:
        macos_imitation.imitate(offline, patch)
        yield


@pytest.fixture
def dead_end_proxy():
    """Counts the connections that would have left the machine, and closes them."""

    class Count(socketserver.BaseRequestHandler):
        def handle(self):
            server.connections += 1

    with socketserver.TCPServer(("127.0.0.1", 0), Count) as server:
        server.connections, server.url = 0, f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
