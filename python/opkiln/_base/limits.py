"""The ranges of arguments that commands and functions share. This imports no torch."""

ACTIVATIONS = ("float", "int8", "int8_per_token")
MAX_CONTEXT = 2**20
MAX_SEED = 2**32 - 1
