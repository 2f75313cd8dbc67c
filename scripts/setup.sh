# shellcheck shell=sh
# Sourced by the other scripts: installs the project with its tools into .venv, once for each
# change of pyproject.toml, and changes to the project's folder.

cd "$(dirname "$0")/.." || exit

if ! cmp -s pyproject.toml .venv/installed-pyproject.toml; then
  if [ ! -x .venv/bin/python ]; then
    for python in "${PYTHON:-python3}" python3.15 python3.14 python3.13 python3.12 python3.11 ''; do
      if [ -z "$python" ]; then
        echo "nestguard needs Python 3.11 or later; install it, or name it in PYTHON" >&2
        exit 1
      fi
      "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    "$python" -m venv .venv || { rm -rf .venv; exit 1; }
  fi
  echo "Installing into .venv (about 600 MB, with Claude Code)..." >&2
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]' >&2 || exit
  cp pyproject.toml .venv/installed-pyproject.toml
fi

# Tests start thousands of Python processes, which must not compile the package each time.
.venv/bin/python -m compileall -q nestguard
