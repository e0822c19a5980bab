"""Benchmarks that ship with the package, so that anyone can measure their own machine."""

LINEAR_PEERS = ("ggml", "xnnpack", "torch")
USUAL_MODEL_PEERS = ("pytorch", "llama.cpp")
MODEL_PEERS = (*USUAL_MODEL_PEERS, "xnnpack")
