"""Write made-up transcripts of Claude Code, and time a proposal on them."""

from __future__ import annotations

import json
import resource
import sys
import time
from pathlib import Path

import click

from nestguard.claude import history

PROMPT = "Write the report of 2026-03-01 for the sales team."
FOLDER = "/srv/sales"
COMMANDS = (
    "git log --since='{} days ago' --oneline | head -20",
    "python3 scripts/report.py --page {} > out/page.txt 2>&1",
    "grep -rn 'order {}' data && wc -l data/orders.csv",
)


def _line(kind: str, content: object) -> str:
    record = {"type": kind, "message": {"role": kind, "content": content}}
    return json.dumps({"promptId": "p", **record, "entrypoint": "sdk-cli", "cwd": FOLDER}) + "\n"


def fill(config: Path, megabytes: float, files: int, share: float, result_bytes: int) -> None:
    """`share` of the sessions have the job's prompt. No two calls are the same."""
    project = config / "projects" / FOLDER.replace("/", "-")
    project.mkdir(parents=True)
    calls = 0
    for number in range(files):
        is_the_jobs = int((number + 1) * share) > int(number * share)
        with open(project / f"session-{number}.jsonl", "w", encoding="utf-8") as file:
            size = file.write(_line("user", PROMPT if is_the_jobs else f"Other work {number}"))
            while size < megabytes * 1e6 / files:
                calls += 1
                given = {"command": COMMANDS[calls % len(COMMANDS)].format(calls)}
                call = {"type": "tool_use", "id": f"t{calls}", "name": "Bash", "input": given}
                result = {"tool_use_id": f"t{calls}", "type": "tool_result"}
                size += file.write(_line("assistant", [call]))
                size += file.write(_line("user", [{**result, "content": "x" * result_bytes}]))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("write")
@click.argument("config", type=click.Path(file_okay=False, path_type=Path))
@click.argument("megabytes", type=click.FloatRange(0))
@click.option("--files", type=click.IntRange(1), default=2000, help="How many sessions.")
@click.option("--share", type=click.FloatRange(0, 1), default=1, help="The job's share of them.")
@click.option("--result-bytes", type=click.IntRange(0), default=4000, help="Of each tool result.")
def write_command(
    config: Path, megabytes: float, files: int, share: float, result_bytes: int
) -> None:
    """Write MEGABYTES of sessions into the new configuration folder CONFIG."""
    fill(config, megabytes, files, share, result_bytes)


@main.command("time")
@click.argument("config")
def time_command(config: str) -> None:
    """Propose the job's list from CONFIG, and print the time and the peak memory."""
    start = time.perf_counter()
    found = history.proposals({"job": history.Job([PROMPT], FOLDER)}, {"CLAUDE_CONFIG_DIR": config})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    mebibytes = peak / 2**20 if sys.platform == "darwin" else peak / 2**10
    print(f"{time.perf_counter() - start:.2f} s, {mebibytes:.0f} MiB: {found.get('job')}")


if __name__ == "__main__":
    main()
