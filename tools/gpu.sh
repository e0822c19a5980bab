#!/usr/bin/env bash
# Builds, tests and times the CUDA kernels on a machine with a GPU.
#
#   tools/gpu.sh [build] [test] [sanitize] [bench]      with no step named, all four
#
# It uses the Python on the PATH, and needs no network: only torch, transformers, pytest, CMake and
# nvcc. If ExecuTorch is installed, it covers the delegate too. The package is laid out in
# build/gpu/site, which can be built on one machine and copied to another. Results go to
# build/gpu/results, or to $RESULTS.
set -euo pipefail
cd "$(dirname "$0")/.."
build=build/gpu
cores=$(getconf _NPROCESSORS_ONLN) # nproc would obey OMP_NUM_THREADS.
results="${RESULTS:-$build/results}"
export PYTHONPATH="$PWD/$build/site${PYTHONPATH:+:$PYTHONPATH}"
executorch=$(python3 -c 'import executorch; print(*executorch.__path__)' 2>/dev/null || true)
if [[ $executorch ]]; then
  export OPKILN_SCRIPTS="$PWD/$build/site/bin"
  export PATH="$OPKILN_SCRIPTS:$PATH"
  export LD_LIBRARY_PATH="$PWD/$build/site/opkiln/lib:$executorch/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
fi

# SKBUILD gives the wheel's layout.
step_build() {
  cmake -S . -B $build -DOPKILN_CUDA=ON -DOPKILN_EXECUTORCH="${executorch:+ON}" \
    -DSKBUILD=2 -DSKBUILD_SCRIPTS_DIR=bin -DPython_EXECUTABLE="$(command -v python3)"
  cmake --build $build --parallel "$cores" --target opkiln_{ops,ops_archive,bench_ops,torch} \
    ${executorch:+opkiln_text opkiln_run_main opkiln-run}
  rm -rf $build/site
  cmake --install $build --prefix $build/site >/dev/null
  cp -r python/opkiln $build/site
}

need_gpu() {
  python3 -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")'
}

# `beside NAME COMMAND...` starts a command in the background, and `finish` reports on them all.
declare -A started
beside() {
  "${@:2}" >"$results/$1.log" 2>&1 &
  started[$1]=$!
}

finish() {
  local name failed=0
  for name in $(printf '%s\n' "${!started[@]}" | sort); do
    wait "${started[$name]}" || { failed=1 && echo "FAILED, see $results/$name.log"; }
    echo "$name: $(grep -E 'passed|failed|SUMMARY' "$results/$name.log" | tail -2 | tr '\n' ' ')"
  done
  started=()
  return $failed
}

pytest=(env OMP_NUM_THREADS=2 python3 -m pytest -p no:cacheprovider)

# Each test that runs on a GPU has "cuda" in its name, its parameters or its file's name.
step_test() {
  for file in $(grep -lE 'cuda|def test_.*[( ]device[,)]' tests/python/test_*.py); do
    # Status 5 means that this file has no such test.
    beside "$(basename "$file" .py)" bash -c '"$@" || (($? == 5))' - "${pytest[@]}" -k cuda "$file"
  done
  OPKILN_CUDA_ISA=sm80 beside sm80 "${pytest[@]}" -k cuda tests/python/test_{cuda,linear}.py
  OPKILN_CUDA_ISA=sm80 beside sm80-layers "${pytest[@]}" tests/python/test_{encoder,experts,recurrent,transformer}_cuda.py
  beside check python3 -m opkiln check --device cuda
  finish
}

# Without PyTorch's cache, each tensor is an allocation whose bounds the tool knows.
sanitize() {
  local words=${2#(} file=${3:-test_cuda.py}
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 beside "$1-${OPKILN_CUDA_ISA:-best}-${file%.py}-${words%% *}" \
    compute-sanitizer --tool "$1" --error-exitcode 1 --kernel-name kns=opkiln \
    "${pytest[@]}" "tests/python/$file" -k "$2"
}

# racecheck is slow, so it gets one weight for each way of unpacking.
step_sanitize() {
  for isa in "" sm80; do
    for tests in "symmetric or offsets or zeros" "own_level or nf4" "super or permuted or zero_point" \
      "views or int4mv or bad_indices or damaged or rounded"; do
      OPKILN_CUDA_ISA=$isa sanitize memcheck "($tests) and not real_models"
    done
    for tests in 4-symmetric 4-offsets nvfp4_super 3-super 8-zeros "rounded and dtype1"; do
      OPKILN_CUDA_ISA=$isa sanitize racecheck "$tests"
    done
    for tool in memcheck racecheck; do
      OPKILN_CUDA_ISA=$isa sanitize $tool "mixed and dtype2 or without_a_slot" test_recurrent_cuda.py
      OPKILN_CUDA_ISA=$isa sanitize $tool "4-symmetric or 3-zeros" test_fused_linear.py
      OPKILN_CUDA_ISA=$isa sanitize $tool "padding or no_key or layer_norm" test_encoder_cuda.py
      OPKILN_CUDA_ISA=$isa sanitize $tool "outside_the_cache" test_transformer_cuda.py
      OPKILN_CUDA_ISA=$isa sanitize $tool "bad_expert or permutation or equal_logits" test_experts_cuda.py
    done
  done
  [[ ! $executorch ]] || sanitize memcheck "pytorchs_tokens or users_op" test_cuda_delegate.py
  finish
}

step_bench() {
  table() { python3 bench/cuda_linear.py "${@:2}" | tee "$results/$1.txt"; }
  table curve --json "$results/curve.json"
  OPKILN_CUDA_PDL=0 table no-early-start --engines opkiln --tokens 1 8 16 64
  OPKILN_CUDA_ISA=sm80 table sm80 --engines opkiln --shapes 14336x4096 --tokens 1 16 64 512
  table widths --engines opkiln --shapes 28672x8192 --tokens 1 --bits {1..8} --group-sizes 32 128
  table forms --engines opkiln int4mv --shapes 14336x4096 --tokens 1 16 64 512 \
    --group-sizes 32 128 --dtypes bfloat16 float16 --forms symmetric offsets
  table wide --engines opkiln --shapes 14336x4096 --tokens 1 16 64 512 --bits 8
  local layers=(--shapes 4096x4096 14336x4096 4096x14336)
  table narrow "${layers[@]}" --engines opkiln humming --tokens 1 8 16 32 64 512 --bits 2 3
  table levels16 "${layers[@]}" --engines opkiln nvfp4 --tokens 1 32 256 --group-sizes 16
  table levels32 "${layers[@]}" --engines opkiln mxfp4 iq4_xs --tokens 1 32 256 --group-sizes 32
  table levels64 "${layers[@]}" --engines opkiln nf4 --tokens 1 32 256 --group-sizes 64
  table float32 --engines opkiln dense --shapes 14336x4096 --tokens 1 16 64 512 --dtypes float32
  python3 bench/cuda_attention.py | tee "$results/attention.txt"
  python3 bench/cuda_layers.py | tee "$results/layers.txt"
  [[ ! $executorch ]] || python3 bench/program_cuda.py | tee "$results/program.txt"
}

(($#)) || set -- build test sanitize bench
for step; do
  if ! declare -F "step_$step" >/dev/null; then
    echo "usage: tools/gpu.sh [build] [test] [sanitize] [bench], got \"$step\"" >&2
    exit 2
  fi
done
mkdir -p "$results"
for step; do
  [[ $step == build ]] || need_gpu
  "step_$step"
done
