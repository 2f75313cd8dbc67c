# shellcheck shell=bash
# Source this file (bash 3.2 or later), then call:
#
#     claude_run LABEL -p "..." --allowedTools "Read,Bash"
#
# A pipe loses the exit code, unless you use `set -o pipefail`.
# It looks for nestguard in NESTGUARD_BIN or on PATH, then at the path in the last line, then in
# ~/.local/bin. So it also works under launchd and cron, whose PATH is short.

claude_run() {
  local label=${1-} program
  [ $# -gt 0 ] && shift
  for program in "${NESTGUARD_BIN:-nestguard}" "$_nestguard_installed" "${HOME-}/.local/bin/nestguard"; do
    if command -v "$program" >/dev/null; then
      "$program" run --label="$label" -- "$@"
      return
    fi
  done
  # On both streams, like every refusal, since callers often drop stderr.
  local refusal="nestguard: $label: REFUSED: nestguard was not found; install it, or set NESTGUARD_BIN"
  echo "$refusal" >&2
  echo "$refusal"
  return 127
}

_nestguard_installed=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]:-$0}")/.." && pwd)/.venv/bin/nestguard
