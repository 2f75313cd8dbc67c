"""One run's life; `run.py` has it in one function. Other packages use only the names below."""

# Each import is an export.
# mypy: implicit-reexport
# ruff: noqa: F401

from nestguard.supervisor.bounds import DEFAULT_TREE_USD
from nestguard.supervisor.call import anchored_for, new_run, settings_for
from nestguard.supervisor.checks import check_protected
from nestguard.supervisor.continuation import carry_over
from nestguard.supervisor.continue_hint import command as continue_command
from nestguard.supervisor.delegation import answer_for
from nestguard.supervisor.end_state import EndStates
from nestguard.supervisor.fingerprints import snapshot_files
from nestguard.supervisor.git.earlier import is_unmerged
from nestguard.supervisor.git.settling import prune_worktree
from nestguard.supervisor.inbox import queued_work, report_status
from nestguard.supervisor.log import LogReader, parse_line
from nestguard.supervisor.mailbox import explaining_sandbox, send_message
from nestguard.supervisor.mask import Mask, without_url_passwords
from nestguard.supervisor.parent import (
    ancestors,
    calling_model,
    enclosing_run,
    require_access,
    require_owner,
    require_readable,
)
from nestguard.supervisor.plan import make_plan
from nestguard.supervisor.process.env import PYTHON, inherited_env
from nestguard.supervisor.process.shell_files import FUNCTIONS_VARIABLE
from nestguard.supervisor.process.spawn import Worker
from nestguard.supervisor.prompt import attached_paths, given_prompt, stdin_has_data
from nestguard.supervisor.recovery import recover_dead, stop_runs, wait_until
from nestguard.supervisor.request import (
    Grant,
    Listener,
    Options,
    PathLike,
    Recheck,
    Request,
    StopHandle,
    parse_request,
    parsed,
    stop_on_signals,
    value_of,
)
from nestguard.supervisor.result import Result, RunFailed, result_of, retry_hint, spoken_for
from nestguard.supervisor.reuse import Saved, record_inputs, why_not_reusable
from nestguard.supervisor.run import supervise
from nestguard.supervisor.scope import Tree, in_a_thread, uninterrupted
from nestguard.supervisor.secrets import fetch_credential
from nestguard.supervisor.session_tree import SessionTree
from nestguard.supervisor.status import check_replaceable as check_status_file
from nestguard.supervisor.steps import children_to_replay, last_denied, step_for, still_tampered
from nestguard.supervisor.stored import CALL_FILE, STORED_FILES, stdin_is_piped
from nestguard.supervisor.stored import call_of as stored_call
from nestguard.supervisor.work import long_digest, work_of
