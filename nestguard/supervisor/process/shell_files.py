"""The files that bash and zsh read before a script, which keep the shims first on its PATH.

A trap does that before each command. A function named `claude` would miss `timeout 60 claude`,
change what `command -v claude` prints, and make `claude & kill $!` kill only a subshell. So one is
defined only where the trap cannot help.
"""

import os
from collections.abc import Mapping
from shlex import quote

from nestguard.claude.program import is_shim_folder
from nestguard.supervisor.process.shell_sessions import RECORDING

_BASH_FILE, _TRAP_FILE = "bash_env.sh", "bash_trap.sh"
# Shell code from `job import`, which turns a call of claude by its path into a plain one.
FUNCTIONS_VARIABLE = "NESTGUARD_SHELL_FUNCTIONS"

_OWN_BASH_ENV = 'if [ -f "${NESTGUARD_USER_BASH_ENV:-}" ]; then . "$NESTGUARD_USER_BASH_ENV"; fi\n'
# Standard error is closed off so that `set -x` does not show the trap. `set -T` takes it into
# functions and subshells, but would do the same to the script's own RETURN or DEBUG trap.
# Assigning to a read-only PATH ends the shell under `set -e` even before `||`, and in POSIX mode
# without `command`.
_BASH_TRAP = r"""__nestguard_shims=FOLDER
__nestguard_function() { function claude { "$__nestguard_shims/claude" "$@"; }; }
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
    function claude { FOLDER/claude "$@"; }
  fi
  return 0
}
"""


def files(folder: str) -> dict[str, str]:
    """Their texts by name, for this folder of shims."""
    # A hook's script leads a session too.
    start = f'{RECORDING}\neval "${{{FUNCTIONS_VARIABLE}-}}"\n'
    texts = {
        _BASH_FILE: start + _OWN_BASH_ENV + _BASH_TRAP,
        _TRAP_FILE: _BASH_TRAP,
        ".zshenv": start + _ZSH,
    }
    return {name: text.replace("FOLDER", quote(folder)) for name, text in texts.items()}


def for_tool_shell(folder: str) -> str:
    """The Bash tool's bash does not read BASH_ENV. Its zsh does read .zshenv."""
    return f'if [ -n "${{BASH_VERSION-}}" ]; then . {quote(os.path.join(folder, _TRAP_FILE))}; fi'


def variables(folder: str, env: Mapping[str, str]) -> dict[str, str]:
    """To be laid over `env`, whose own files are still read."""
    pinned = {"BASH_ENV": os.path.join(folder, _BASH_FILE), "ZDOTDIR": folder}
    if (own := env.get("BASH_ENV")) and not is_shim_folder(os.path.dirname(own)):
        pinned["NESTGUARD_USER_BASH_ENV"] = own
    if (own := env.get("ZDOTDIR")) and not is_shim_folder(own):
        pinned["NESTGUARD_USER_ZDOTDIR"] = own
    return pinned
