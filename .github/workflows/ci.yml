name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The vendors' drivers run on simulators here, and OpenCL on PoCL: no job has a GPU.
  contract:
    name: contract (${{ matrix.accelerator }})
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        accelerator: [host, cuda, rocm, supa, supa-legacy, npu, xpu, musa, maca, opencl]
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@stable
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.accelerator == 'opencl'
      - run: cargo xtask contract ${{ matrix.accelerator }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: contract-${{ matrix.accelerator }}
          path: target/contract

  all:
    name: every suite
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@stable
        with:
          components: clippy, rustfmt
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run
