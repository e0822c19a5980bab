# What the emulator can't show: Apple's SDK, its shader compiler and its GPU. See docs/metal.md.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      runner:
        description: The label of a runner with Apple silicon
        default: macos-15

permissions:
  contents: read

jobs:
  metal:
    runs-on: ${{ inputs.runner || 'macos-15' }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      - name: Build, with both Metal hosts
        run: make install DEFINES="OPKILN_EXECUTORCH_METAL=ON"

      - name: Compile each shader with Apple's compiler
        run: |
          status=0
          for shader in build/dev/opkiln_metal/*.metal; do
            # The delegate asks for 3.1. PyTorch asks for that or a later one.
            for version in 3.1 3.2; do
              xcrun -sdk macosx metal -std=metal$version -fno-fast-math -c "$shader" -o "$shader.air" &&
                xcrun -sdk macosx metallib "$shader.air" -o "$shader.metallib" || status=1
            done
          done
          exit "$status"

      - name: Check the CPU kernels
        run: .venv/bin/opkiln check --device cpu

      # A hosted runner's GPU is virtual, and has no SIMD-group reductions or matrices.
      - name: Check the Metal kernels
        if: runner.environment == 'self-hosted'
        env:
          MTL_DEBUG_LAYER: "1"
        run: .venv/bin/opkiln check --device mps
