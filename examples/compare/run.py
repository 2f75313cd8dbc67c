"""Compare a nested and a flat design on the real CLI, offline and at no cost.

The replies and their prices are scripted here, so the figures show the method and not a finding.
Arguments are passed on to `nestguard compare`.
"""

import shlex
import sys
import tempfile
from pathlib import Path

from nestguard.testing import Offline, ScriptedAPI, bash, bundled_claude, say, tool

SUITE = Path(__file__).resolve().with_name("suite.toml")


def delegate(request):
    task = request.prompt.rpartition("\n\n")[2]
    worker = ["nestguard", "run", "--label", "worker", "--", "-p", task]
    return bash(shlex.join([*worker, "--allowedTools", "Read,Edit"]), usd=0.05)


def summarise(request):
    # The manager rounds the worker's figure, which makes one task flip.
    return say(request.tool_results[-1].replace("375", "about 400"), usd=0.02)


def write_scripts(api):
    api.script("manager", delegate, summarise)
    api.script(
        "proofread",
        tool("Read", file_path="chapter.md", usd=0.05),
        tool("Edit", file_path="chapter.md", old_string="teh", new_string="the"),
        say("I changed teh to the."),
    )
    api.script("sales", tool("Read", file_path="sales.csv", usd=0.05), say("375 copies."))
    api.script("blurb", say("How the moon moves the sea, twice a day.", usd=0.05))
    api.script("grader", tool("StructuredOutput", passed=True, reason="One sentence, on tides."))


def main(arguments):
    claude = bundled_claude()
    if claude is None:
        sys.exit("This needs the CLI that comes with the SDK: pip install claude-agent-sdk")
    # Kept, so that the runs can be read afterwards.
    folder = Path(tempfile.mkdtemp(prefix="nestguard-example-"))
    with ScriptedAPI() as api:
        write_scripts(api)
        offline = Offline(folder, api, claude)
        command = ["compare", str(SUITE), "--out", str(folder / "results"), *arguments]
        done = offline.nestguard(*command, stdout=None, stderr=None)
    print(f"To read a run: export NESTGUARD_HOME={offline.state}", file=sys.stderr)
    return done.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
