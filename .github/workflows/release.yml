name: Release

on:
  push:
    tags: ["*-v[0-9]*"]  # such as step-timer-v0.1.0

permissions:
  contents: read

concurrency:
  group: publish-${{ github.ref }}

jobs:
  build:
    name: Check the tag, and build
    runs-on: ubuntu-latest
    timeout-minutes: 45
    outputs:
      package: ${{ steps.tag.outputs.package }}
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683  # v4.2.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a26af69be951a213d495a4c3e4e4022e16d87065  # v5.6.0
        with:
          python-version: "3.11"
      - id: tag
        run: |
          package=$(python scripts/release.py "$GITHUB_REF_NAME")
          echo "package=$package" >>"$GITHUB_OUTPUT"
      - run: scripts/nox -s dist -- "$GITHUB_REF_NAME"
        env:
          REPOSITORY_URL: ${{ github.server_url }}/${{ github.repository }}
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02  # v4.6.2
        with:
          name: dist
          path: dist
          if-no-files-found: error

  ci:
    name: CI
    needs: build
    # actionlint 1.7 does not know the `$/` form that zizmor prefers.
    uses: ./.github/workflows/ci.yml  # zizmor: ignore[self-repository]

  # The only job that may publish. It runs none of the repository's code.
  publish:
    name: Publish
    needs: [build, ci]
    runs-on: ubuntu-latest
    timeout-minutes: 10
    environment: pypi-${{ needs.build.outputs.package }}
    permissions:
      id-token: write  # for trusted publishing
    steps:
      - uses: actions/download-artifact@d3f86a106a0bac45b974a628896c90dbdf5c8093  # v4.3.0
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@dc37677b2e1c63e2034f94d8a5b11f265b73ba33  # v1.14.2
