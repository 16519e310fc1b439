name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:  # before a release

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  nox:
    name: ${{ matrix.session }} (Python ${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session:
          - lint
          - types
          - tests
          - paddleformers
          - simulated_gpu
          - namespaces
          - sanitizers
          - integration
          - compatibility
          - docs
          - demo
          - install
          - workflows
        python: ["3.11"]
        include:
          - session: tests
            python: "3.13"
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683  # v4.2.2
        with:
          persist-credentials: false
          fetch-depth: 0  # `compatibility` installs an earlier release
      - uses: actions/setup-python@a26af69be951a213d495a4c3e4e4022e16d87065  # v5.6.0
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.session == 'workflows'
        uses: mamba-org/setup-micromamba@d7c9bd84e824b79d2af72a2d4196c7f4300d3476  # v3.0.0
        with:
          init-shell: none
      - run: scripts/nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
