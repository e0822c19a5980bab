"""The ranges of arguments that commands and functions share. This imports no torch."""

ACTIVATIONS = ("float", "int8", "int8_per_token")
LEVELS = ("nf4", "iq4", "fp4")
EXPORT_CONTEXT = 2048  # By default, since a .pte plans its whole cache.
MAX_CONTEXT = 2**20
MAX_CACHE_TOKENS = 2**31 - 1
MAX_SEQUENCES = 1024
MAX_SEED = 2**32 - 1
MIN_CALIBRATION_TOKENS = 128
MAX_CALIBRATION_TOKENS = 2**18
