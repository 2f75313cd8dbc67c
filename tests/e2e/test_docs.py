"""The manual's examples run, its links lead somewhere, and its references are complete."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import configure, write

import nestguard
from nestguard.config.models import ConfigFile, JobTable

pytestmark = pytest.mark.no_ledger

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
# The other pages' examples are run beside the tests of their features.
PAGES = [
    *("getting-started", "moving", "delegating", "verdicts", "continuing", "teamwork"),
    *("configuration", "python-api", "testing"),
]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *(DOCS / f"{p}.md" for p in PAGES)], ids=lambda p: p.stem
)
def test_a_pages_examples_run_in_order(offline, page):
    env = {**offline.env, "PATH": f"{Path(sys.executable).parent}:{offline.env['PATH']}"}
    blocks = re.findall(r"^```(sh|python|toml)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    assert blocks
    for language, code in blocks:
        if language == "toml":
            configure(offline, code)
            continue
        if "def test_" in code:
            command = [sys.executable, "-m", "pytest", write(offline.project / "test_it.py", code)]
        else:
            command = (
                ["/bin/bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
            )
        done = subprocess.run(command, env=env, input="", capture_output=True, text=True)
        assert done.returncode == 0 and "REFUSED" not in done.stdout, (
            code + done.stdout + done.stderr
        )


def test_the_command_reference_is_fresh():
    reference = runpy.run_path(str(ROOT / "scripts/reference.py"))
    assert reference["PAGE"].read_text("utf-8") == reference["page"](), "run scripts/reference.py"


def test_every_configuration_key_is_documented():
    keys = {*ConfigFile.model_fields, *JobTable.model_fields}
    page = (DOCS / "configuration.md").read_text("utf-8")
    assert [key for key in keys if not re.search(rf"`\[?{key}\b", page)] == []


def test_every_public_name_is_documented():
    page = (DOCS / "python-api.md").read_text("utf-8")
    assert [
        name for name in (*nestguard.__all__, *nestguard.Result._fields) if f"`{name}" not in page
    ] == []


def test_every_public_name_can_be_imported():
    assert all(getattr(nestguard, name) for name in nestguard.__all__)


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *DOCS.glob("*.md"), *ROOT.glob("launchd/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                slugs = [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, f"{page.name} links to {file}#{anchor}"
