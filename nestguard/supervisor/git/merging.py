"""Taking a commit into the caller's checkout: wholly, or not at all.

Commits are combined without any checkout. The caller's then only moves forward, under its index
lock: first the files, then the index, and last the branch. Until that last step, `undo` goes back.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nestguard.policy.outcomes import some_of
from nestguard.supervisor.git import locks
from nestguard.supervisor.git.command import BRANCHES, Checkout, GitError, joined, split
from nestguard.supervisor.git.worktrees import unfinished_operation

MAX_NAMED = 5
_ABSENT, _SUBMODULE = "000000", "160000"


class Step(NamedTuple):
    """A branch's move from one commit to a descendant of it."""

    branch: str
    old: str
    new: str


class Change(NamedTuple):
    name: str
    old_mode: str
    new_mode: str
    old_object: str


def named(names: Sequence[str]) -> str:
    return some_of(names, MAX_NAMED)


def combined(checkout: Checkout, ours: str, theirs: str, message: str) -> str:
    """A commit that holds both. No branch and no file changes."""
    if checkout.is_ancestor(ours, theirs):
        return theirs
    options = ("--write-tree", "--name-only", "-z")
    output = checkout.git("merge-tree", *options, ours, theirs, codes=(0, 1))
    # Only a conflict has a section of messages.
    head, has_conflicts, _ = output.partition(b"\0\0")
    if not head:
        raise GitError("git cannot combine the two commits")
    tree, *conflicts = split(head)
    if has_conflicts or conflicts:
        raise GitError(f"there is a conflict in {named(conflicts) or 'a renamed folder'}")
    return checkout.new_commit(tree, (ours, theirs), message)


def changes(checkout: Checkout, step: Step) -> list[Change]:
    options = ("-r", "-z", "--raw", "--no-renames", "--ignore-submodules=none")
    fields = split(checkout.git("diff-tree", *options, step.old, step.new))
    return [
        Change(name, *facts.removeprefix(":").split()[:3])
        for facts, name in zip(fields[::2], fields[1::2], strict=True)
    ]


def advance(checkout: Checkout, step: Step, run_id: str, record: Callable[[], None]) -> bool:
    """False if the branch has moved meanwhile. `record` is called before anything changes."""
    with locks.locked_index(checkout, run_id) as locked:
        if locked.branch() != step.branch:
            raise GitError(f"{locked.top} is no longer on that branch")
        if locked.commit_of("HEAD") != step.old:
            return False
        if unfinished_operation(locked):
            raise GitError(f"a merge, rebase or cherry-pick is under way in {locked.top}")
        if clashes := _uncommitted_in_the_way(locked, step):
            raise GitError(f"{locked.top} has uncommitted changes to {named(clashes)}")
        locked.git("update-index", "-q", "--ignore-submodules", "--refresh")
        locked.git("read-tree", "--dry-run", "-m", "-u", step.old, step.new)
        record()
        try:
            locked.git("read-tree", "-m", "-u", step.old, step.new)
            locks.save_index(locked)
            locked.move_branch(step.branch, step.new, step.old)
        except (GitError, OSError):
            undo(locked, step)
            raise
    return True


def _uncommitted_in_the_way(checkout: Checkout, step: Step) -> list[str]:
    """Git itself would overwrite an ignored file, and bring back a deleted one."""
    touched = {change.name: change for change in changes(checkout, step)}
    unstaged = checkout.git("ls-files", "-z", "--modified", "--deleted")
    staged = checkout.git("diff-index", "-z", "--cached", "--name-only", step.old, "--")
    found = touched.keys() & {*split(unstaged), *split(staged)}
    tracked = {name for name, change in touched.items() if change.old_mode != _ABSENT}
    for name, change in touched.items():
        if change.new_mode != _ABSENT and change.old_mode != _SUBMODULE:
            found.update(set(_files_at(checkout.top, name)) - tracked)
    return sorted(found)


def _files_at(top: str, name: str) -> list[str]:
    """Those that would have to give way to a file of this name."""
    parts = name.split("/")
    for count in range(1, len(parts) + 1):
        path = os.path.join(top, *parts[:count])
        if os.path.islink(path) or not os.path.isdir(path):
            return ["/".join(parts[:count])] if os.path.lexists(path) else []
    walk = os.walk(os.path.join(top, name))
    inside = (os.path.join(folder, file) for folder, _, files in walk for file in files)
    return [os.path.relpath(path, top) for path in inside]


def undo(locked: Checkout, step: Step) -> None:
    """For an `advance` that got anywhere but to its end. A file edited since then stays."""
    touched = changes(locked, step)
    for change in touched:
        if change.new_mode not in (_ABSENT, _SUBMODULE) and _is_from(locked, step.new, change.name):
            os.unlink(path := os.path.join(locked.top, change.name))
            with contextlib.suppress(OSError):
                os.removedirs(os.path.dirname(path))
    entries = (f"{each.old_mode} {each.old_object}\t{each.name}" for each in touched)
    locked.git("update-index", "-z", "--index-info", input=joined(entries))
    before = (each.name for each in touched if each.old_mode != _ABSENT)
    missing = (name for name in before if not _files_at(locked.top, name))
    locked.git("checkout-index", "--force", "--index", "-z", "--stdin", input=joined(missing))
    locks.save_index(locked)


def _is_from(checkout: Checkout, commit: str, name: str) -> bool:
    """Whether the file is the commit's, or as much of it as git had written."""
    if _files_at(checkout.top, name) != [name]:
        return False
    path = os.path.join(checkout.top, name)
    content = checkout.git("cat-file", "--filters", f"{commit}:{name}")
    if os.path.islink(path):
        return os.fsencode(os.readlink(path)) == content
    with open(path, "rb") as file:
        return content.startswith(file.read())


def recover(checkout: Checkout, step: Step | None, run_id: str) -> bool:
    """Clear up after a dead run, whose last recorded step this was. True if it had been taken."""
    with locks.abandoned_index(checkout, run_id) as locked:
        if step is None:
            return False
        was_taken = checkout.is_ancestor(step.new, BRANCHES + step.branch)
        if locked:
            # No commit could begin while the index was locked, so these are the dead git's.
            branch_lock = os.path.join(locked.common_dir, f"{BRANCHES}{step.branch}.lock")
            locks.remove_files(branch_lock, os.path.join(locked.git_dir, "HEAD.lock"))
            if not was_taken:
                undo(locked, step)
    return was_taken
