#!/usr/bin/env bash
# Compiles the CUDA kernels and the delegate's host with no GPU, and loads the kernels with no driver.
set -euo pipefail
cd "$(dirname "$0")/../.."
export PATH="$(realpath "${VENV:-.venv}")/bin:$PATH:/usr/local/cuda/bin"
export CCACHE_BASEDIR="$PWD"

if ! command -v nvcc >/dev/null; then
  toolkit="$PWD/build/cuda-toolkit/nvidia/cu13"
  if [[ ! -x "$toolkit/bin/nvcc" ]]; then
    python -m pip install --quiet --target build/cuda-toolkit \
      "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.2"
    ln -s lib "$toolkit/lib64" # Where nvcc looks.
  fi
  PATH="$toolkit/bin:$PATH"
fi

# The tests' flags let the compiler cache serve every file that `make test` has built.
cmake -S . -B build/cuda -G Ninja --log-level=WARNING \
  -DOPKILN_CUDA=ON -DOPKILN_TESTS=ON -DOPKILN_TORCH=OFF -DOPKILN_EXECUTORCH=OFF \
  -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache
cmake --build build/cuda --target opkiln_ops --parallel "$(nproc)" | tee build/cuda/log
# The host needs no toolkit, so `make test` runs it too. Here it meets NVIDIA's own declarations.
nvcc -std=c++17 -Iinclude -Isrc --compile --output-directory build/cuda \
  src/runtimes/cuda/*.cpp tests/cpp/support/cuda_driver.cpp

# The assembler only remarks that it has made Hopper's products wait for each other.
if grep "Potential Performance Loss" build/cuda/log; then exit 1; fi
python -c 'import ctypes; ctypes.CDLL("build/cuda/libopkiln_ops.so")'
