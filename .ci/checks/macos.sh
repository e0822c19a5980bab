#!/usr/bin/env bash
# Compiles and links the whole wheel for arm64 macOS, against the wheels of PyTorch and ExecuTorch
# for it, and Apple's metal-cpp headers. Nothing is optimized, since nothing is run.
set -euo pipefail
cd "$(dirname "$0")/../.."
export PATH="$(realpath "${VENV:-.venv}")/bin:$PATH"
zig=ziglang==0.17.1
wheels="$PWD/build/macos-wheels"

if [[ ! -d $wheels ]]; then
  install=(python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile)
  if command -v uv >/dev/null; then
    install=(uv pip install --quiet --no-deps)
    export MACOSX_DEPLOYMENT_TARGET=14.0
    platform=(--python-platform aarch64-apple-darwin)
  else
    platform=(--only-binary=:all: --platform macosx_14_0_arm64)
  fi
  rm -rf "$wheels.new"
  "${install[@]}" --target "$wheels.new" "$zig"
  "${install[@]}" --target "$wheels.new" "${platform[@]}" mlx-metal==0.32.5 \
    $(grep -E '^(torch|executorch)==' requirements/base.txt)
  mv "$wheels.new" "$wheels"
fi

# Stand-ins for the frameworks. Each exports what Apple's own build of MLX takes from it.
mkdir -p build/macos-sdk
cp -ru tests/macos/*.framework build/macos-sdk
for framework in CoreGraphics Foundation Metal; do
  symbols=$(llvm-nm-19 -mu "$wheels/mlx/lib/libmlx.dylib" |
    sed -nE "s/.* (_\w+) \(from (${framework/Foundation/Foundation|CoreFoundation|libobjc})\)$/\1/p" | paste -sd,)
  mkdir -p "build/macos-sdk/$framework.framework"
  cat >"build/macos-sdk/$framework.framework/$framework.tbd" <<END
--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: /System/Library/Frameworks/$framework.framework/$framework
exports:
  - targets: [ arm64-macos ]
    symbols: [ ${symbols:-_unused} ]
...
END
done

export ZIG="$wheels/ziglang/zig" FRAMEWORKS=../macos-sdk
export CCACHE_BASEDIR="$PWD" CCACHE_DEPEND=1 CCACHE_COMPILERCHECK="string:$zig $(cksum <tests/macos/zig-c++)"
cmake -S . -B build/macos -G Ninja --log-level=WARNING \
  -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 \
  -DCMAKE_CXX_COMPILER="$PWD/tests/macos/zig-c++" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache \
  -DCMAKE_AR="$(command -v llvm-ar-19)" -DCMAKE_RANLIB="$(command -v llvm-ranlib-19)" \
  -DCMAKE_INSTALL_NAME_TOOL="$(command -v llvm-install-name-tool-19)" \
  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-Wall -Wextra -Werror" \
  -DSKBUILD=2 -DSKBUILD_SCRIPTS_DIR=bin -DOPKILN_CUDA=OFF -DOPKILN_EXECUTORCH_METAL=ON \
  -DOPKILN_TORCH_DIR="$wheels/torch" -Dexecutorch_DIR="$wheels/executorch/share/cmake" \
  -DOPKILN_METAL_CPP="$wheels/mlx/include/metal_cpp"
cmake --build build/macos --parallel "$(nproc)" -- -k 0

# CMake ignores a failure to write a search path at install time.
cmake --install build/macos --prefix build/macos/wheel >/dev/null
llvm-objdump-19 --macho --rpaths build/macos/wheel/bin/opkiln-run |
  grep "@loader_path/../lib/python3.20/site-packages/opkiln/lib"
