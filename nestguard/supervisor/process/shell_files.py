"""The files that bash and zsh read before a script, which keep the shims first on its PATH.

A trap does that before each command. A function named `claude` would miss `timeout 60 claude`,
and change what `command -v claude` prints, so one is defined only where the trap cannot help.
"""

import os
from collections.abc import Mapping
from shlex import quote

from nestguard.claude.program import is_shim_folder
from nestguard.config import calling_shell
from nestguard.supervisor.process.shell_sessions import RECORDING

_BASH_FILE = "bash_env.sh"
# Shell code from `job import`, which turns a call of claude by its path into a plain one.
FUNCTIONS_VARIABLE = "NESTGUARD_SHELL_FUNCTIONS"

# Standard error is closed off so that `set -x` does not show the trap. `set -T` takes it into
# functions and subshells, but would do the same to the script's own RETURN or DEBUG trap.
# Assigning to a read-only PATH ends the shell under `set -e` even before `||`, and in POSIX mode
# without `command`.
_BASH = r"""if [ -f "${NESTGUARD_USER_BASH_ENV:-}" ]; then . "$NESTGUARD_USER_BASH_ENV"; fi
__nestguard_shims=FOLDER
__nestguard_function() { CLAUDE_FUNCTION; }
set -T
trap '{
  case ${PATH-} in "$__nestguard_shims":*) ;;
    *) __nestguard_options=$-; set +e
      command export PATH="$__nestguard_shims:${PATH-}" || __nestguard_function
      case $__nestguard_options in *e*) set -e ;; esac ;;
  esac
  case $BASH_COMMAND in
    trap\ *RETURN*|trap\ *DEBUG*) set +T; __nestguard_function ;;
    *PATH=*\ claude\ *) __nestguard_function ;;
  esac
} 2>/dev/null' DEBUG
"""

# The owner's files see the owner's ZDOTDIR, and the programs that a script starts see ours.
# zsh runs the trap only once for a whole `a && b`.
_ZSH = r"""unset ZDOTDIR
if [[ -n ${NESTGUARD_USER_ZDOTDIR-} ]]; then export ZDOTDIR=$NESTGUARD_USER_ZDOTDIR; fi
if [[ -f ${ZDOTDIR:-$HOME}/.zshenv ]]; then . "${ZDOTDIR:-$HOME}/.zshenv"; fi
TRAPDEBUG() {
  { emulate -L zsh; unsetopt xtrace; } 2>/dev/null
  local shims=FOLDER
  if [[ $ZDOTDIR != $shims ]]; then export NESTGUARD_USER_ZDOTDIR=$ZDOTDIR; fi
  if [[ $ZSH_EVAL_CONTEXT != file* && $ZSH_DEBUG_CMD != *ZDOTDIR* &&
        $ZSH_EVAL_CONTEXT != *:file* ]]; then
    export ZDOTDIR=$shims
  elif [[ -n $NESTGUARD_USER_ZDOTDIR ]]; then
    export ZDOTDIR=$NESTGUARD_USER_ZDOTDIR
  else
    unset ZDOTDIR
  fi
  if [[ $PATH != $shims:* && ${(t)PATH} != *readonly* ]]; then export PATH=$shims:$PATH; fi
  if [[ $PATH != $shims:* || $ZSH_DEBUG_CMD == *(PATH=|path=|source )*' claude '* ]]; then
    CLAUDE_FUNCTION
  fi
  return 0
}
"""


def files(folder: str) -> dict[str, str]:
    """Their texts by name, for this folder of shims."""
    texts = {_BASH_FILE: _BASH, ".zshenv": _ZSH}
    # A hook's script leads a session too.
    start = f'{RECORDING}\neval "${{{FUNCTIONS_VARIABLE}-}}"\n'
    function = calling_shell.function("claude", "FOLDER/claude")
    return {
        name: start + text.replace("CLAUDE_FUNCTION", function).replace("FOLDER", quote(folder))
        for name, text in texts.items()
    }


def variables(folder: str, env: Mapping[str, str]) -> dict[str, str]:
    """To be laid over `env`, whose own files are still read."""
    pinned = {"BASH_ENV": os.path.join(folder, _BASH_FILE), "ZDOTDIR": folder}
    if (own := env.get("BASH_ENV")) and not is_shim_folder(os.path.dirname(own)):
        pinned["NESTGUARD_USER_BASH_ENV"] = own
    if (own := env.get("ZDOTDIR")) and not is_shim_folder(own):
        pinned["NESTGUARD_USER_ZDOTDIR"] = own
    return pinned
