"""`ping_url` hears of each tree's start and end, and stays secret."""

import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from helpers import (
    configure,
    files_holding,
    ledger_runs,
    log_in_with_a_subscription,
    wait_for,
    write,
)
from scheduling_helpers import in_process

from nestguard.notify import ping
from nestguard.policy.units import parse_ping_url
from nestguard.testing import error, say

SECRET = "made-up-check"


class Monitor(ThreadingHTTPServer):
    """Notes each ping when it answers. A start waits for `takes_start`."""

    def __init__(self):
        self.pings, self.status, self.takes_start = [], 200, threading.Event()
        self.takes_start.set()
        self.has_start = threading.Event()
        monitor = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                if "/start" in self.path:
                    monitor.has_start.set()
                    monitor.takes_start.wait(30)
                monitor.pings.append(self.path)
                self.send_response(monitor.status)
                self.end_headers()

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.table = f'[notify]\nping_url = "{self.origin}/{SECRET}/?create=1"\n'

    @property
    def events(self):
        return [urlsplit(each).path.removeprefix(f"/{SECRET}") for each in self.pings]

    @property
    def run_ids(self):
        return [parse_qs(urlsplit(each).query)["rid"][0] for each in self.pings]


@pytest.fixture
def monitor():
    with Monitor() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def job(offline, monitor, keys):
    configure(offline, f"{monitor.table}[jobs.a]\n{keys}")
    return offline.nestguard("job", "run", "a")


def test_each_tree_sends_its_start_and_its_end(offline, monitor):
    job(offline, monitor, "command = 'env; cat nestguard.toml; nestguard exec --label b -- true'")
    job(offline, monitor, "command = 'exit 4'")
    job(offline, monitor, "command = 'exit 4'\nwhen = 'false'")
    assert monitor.events == ["/start", "", "/start", "/4", "/start", ""]
    assert monitor.run_ids[::2] == monitor.run_ids[1::2] and len(set(monitor.run_ids)) == 3
    assert all("?create=1&" in each for each in monitor.pings)
    assert files_holding(offline.state, SECRET) == []


def test_a_broken_configuration_or_ledger_is_a_failure(offline, monitor):
    job(offline, monitor, "command = no quotes")
    write(offline.state / "ledger.sqlite3", "not a ledger" * 1000)
    job(offline, monitor, "command = 'true'")
    assert monitor.events == ["/2", "/75"]


def test_a_slow_start_delays_no_work_and_stays_first_after_a_kill(offline, monitor):
    configure(offline, f"{monitor.table}[jobs.a]\ncommand = 'touch working; sleep 60'")
    monitor.takes_start.clear()
    with offline.start("job", "run", "a") as first:
        wait_for(lambda: (offline.project / "working").exists() and monitor.has_start.is_set())
        first.kill()
    wait_for(lambda: ledger_runs(offline)[0].ended)
    time.sleep(0.7)  # An end that did not wait would arrive in this time.
    monitor.takes_start.set()
    wait_for(lambda: len(monitor.pings) == 2)
    assert monitor.events == ["/start", "/137"] and len(set(monitor.run_ids)) == 1


def test_an_overlap_is_silent_and_a_stop_is_not(offline, monitor):
    configure(offline, f"{monitor.table}[jobs.a]\ncommand = 'sleep 60'")
    with offline.start("job", "run", "a") as first:
        wait_for(lambda: monitor.pings)
        assert offline.nestguard("job", "run", "a").returncode == 75
        in_process(offline, "stop", ledger_runs(offline)[0].id)
        first.wait()
    assert monitor.events == ["/start", "/143"]


def test_a_wait_for_a_reset_stays_one_job(offline, monitor):
    log_in_with_a_subscription(offline)
    limit = {"status": "rejected", "reset": int(time.time()) + 7200}
    limit |= {"overage-status": "rejected", "representative-claim": "five_hour"}
    headers = {f"anthropic-ratelimit-unified-{name}": str(each) for name, each in limit.items()}
    replies = iter([error(429, "no", headers)])
    prompt = offline.api.script("a", lambda _: next(replies, say("done")))
    keys = f"prompt = '{prompt}'\nallowed_tools = 'Read'\nwhen = 'echo >> asked'"
    configure(offline, f"wait_for_reset = true\n{monitor.table}[jobs.a]\n{keys}")
    with offline.start("job", "run", "a") as root:
        wait_for(lambda: len(ledger_runs(offline)) == 2)
        in_process(offline, "resume")
        assert root.wait() == 0
    assert monitor.events == ["/start", ""] and len(set(monitor.run_ids)) == 1
    assert (offline.project / "asked").read_text() == "\n"


def test_a_failed_ping_is_a_notice_and_is_not_sent_later(offline, monitor):
    monitor.status = 500
    done = job(offline, monitor, "command = 'true'")
    assert done.returncode == 0 and "ping_url: the server answered HTTP 500" in done.stderr
    assert SECRET not in done.stderr and files_holding(offline.state, SECRET) == []
    assert monitor.events == ["/start", "", "", ""] and not (offline.state / "outbox").exists()


def test_the_jobs_own_address_and_proxy_apply(offline, monitor, dead_end_proxy):
    keys = f"notify.ping_url = '{dead_end_proxy.url}/own'\nenv.HTTP_PROXY = '{monitor.origin}'"
    job(offline, monitor, f"command = 'true'\n{keys}")
    job(offline, monitor, "command = 'true'\nnotify.ping_url = ''")
    assert (monitor.events, dead_end_proxy.connections) == (["/own/start", "/own"], 0)


def test_doctor_warns_of_a_shared_address(offline, monitor):
    jobs = f"{monitor.table}[jobs.a]\ncommand = 'true'\n[jobs.b]\ncommand = 'true'\n"
    configure(offline, jobs)
    said = in_process(offline, "doctor", "--json").stdout
    assert "a, b share one ping_url" in said and SECRET not in said
    configure(offline, f"{jobs}notify.ping_url = '{monitor.origin}/b'")
    assert "share one" not in in_process(offline, "doctor", "--json").stdout


@pytest.mark.parametrize(
    "value", [SECRET, f"ftp://h/{SECRET}", f"http://h/{SECRET} x", f"http://[/{SECRET}", [SECRET]]
)
def test_a_malformed_address_is_an_error_that_does_not_repeat_it(value):
    with pytest.raises(ValueError, match="write one address") as raised:
        parse_ping_url(value)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "event", "expected"),
    [
        ("https://h/x", "", "https://h/x?"),
        ("https://h/x/", "start", "https://h/x/start?"),
        ("https://u:p@h:8/x/?a=b", "3", "https://u:p@h:8/x/3?a=b&"),
        ("http://h", "start", "http://h/start?"),
    ],
)
def test_the_event_goes_before_the_query(url, event, expected):
    before, _, rid = ping.address(parse_ping_url(f" {url} "), event, "0123456789ab").partition(
        "rid="
    )
    assert before == expected and str(uuid.UUID(rid)) == rid
