# Builds what `cargo xtask package` builds, for every platform. It publishes nothing.
# It is linted by .ci/run, and has never been run.
name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
env:
  BASE_URL: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}

jobs:
  native:
    strategy:
      fail-fast: false
      matrix:
        # The oldest Ubuntu on offer, since its glibc is the oldest that the programs will run on.
        runner: [ubuntu-22.04, ubuntu-22.04-arm, macos-15-intel, macos-15, windows-2022]
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 24
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo xtask package --base-url "$BASE_URL"
      - uses: actions/upload-artifact@v4
        with:
          name: native-${{ matrix.runner }}
          path: target/dist

  musl:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      # Node can load only an addon that links to musl dynamically.
      - run: >-
          docker run --rm --volume "$PWD:/src" --workdir /src --env BASE_URL
          --env RUSTFLAGS="-C target-feature=-crt-static" rust:1.95-alpine sh -c
          "apk add build-base nodejs npm python3 && cargo xtask package --base-url $BASE_URL"
      - uses: actions/upload-artifact@v4
        with:
          name: musl-${{ matrix.runner }}
          path: target/dist

  # krew cannot tell musl from glibc, so its manifest has only the native archives.
  krew:
    needs: native
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: native-*
      - run: jq --slurp '.[0] * {spec:{platforms:[.[].spec.platforms[]]}}' native-*/vigil.yaml > vigil.yaml
      - uses: actions/upload-artifact@v4
        with:
          name: krew
          path: vigil.yaml
