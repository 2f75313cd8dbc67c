"""Three reviewers and an editor, as one tree with one budget.

python examples/orchestrate.py DRAFT.md
"""

import sys

from nestguard import RunFailed, run_child, run_children, tree

ANGLES = ["facts", "structure", "tone"]


def review(draft: str) -> str:
    with tree("review", tree_budget=4, timeout="20m"):
        reviews = run_children(
            "reviewer",
            "Review {file} for {angle}. Name at most five problems.",
            [{"name": angle, "angle": angle, "file": draft} for angle in ANGLES],
            allowed_tools=["Read"],
        ).raise_for_status()
        findings = "\n\n".join(f"## {each.item}\n{each.text}" for each in reviews)
        prompt = f"Merge these reviews into one list, worst first.\n\n{findings}"
        return run_child("editor", prompt, allowed_tools=[]).raise_for_status().text


if __name__ == "__main__":
    try:
        print(review(sys.argv[1]))
    except RunFailed as failure:
        print(failure, file=sys.stderr)
        sys.exit(failure.result.exit_code)
