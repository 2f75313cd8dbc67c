name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
        python: ["3.11", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os == 'Linux'
        run: |
          sudo apt-get update -qq && sudo apt-get install -y -qq bubblewrap socat zsh
          # Ubuntu keeps bubblewrap from creating user namespaces.
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          echo REQUIRE_SANDBOX=1 >> "$GITHUB_ENV"
      # The tests run Claude Code against a scripted API, so they need no secret.
      - run: scripts/test
      - run: scripts/test -m load
