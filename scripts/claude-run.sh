# shellcheck shell=bash
# Source this file (bash 3.2 or later), then call:
#
#     claude_run LABEL -p "..." --allowedTools "Read,Bash"
#
# Where nestguard is not on PATH, as under launchd, set NESTGUARD_BIN to its absolute path.

claude_run() {
  local label=${1-} program
  [ $# -gt 0 ] && shift
  for program in "${NESTGUARD_BIN:-nestguard}" "${HOME-}/.local/bin/nestguard" "$_nestguard_clone/.venv/bin/nestguard"; do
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

_nestguard_clone=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]:-$0}")/.." && pwd)
