"""The constant methods of a text program. src/text/session/model.cpp reads the same ones."""

# In format 1, forward takes its tokens as [T], not [1, T].
CURRENT_VERSION = 2

VERSION = "opkiln_text_version"
CONTEXT = "opkiln_context"
MAX_TOKENS = "opkiln_max_tokens"

# Each of these may be absent.
STOP_TOKENS = "opkiln_stop_tokens"
TOKENIZER_JSON = "opkiln_tokenizer_json"
TOKENIZER_TABLES = "opkiln_tokenizer"
RAW_TEMPLATE = "opkiln_raw_template"
TOKENIZER_CONFIG = "opkiln_tokenizer_config"
MARKERS = "opkiln_markers"
CHAT_PIECES = "opkiln_chat_pieces"
CHAT_TEMPLATE = "opkiln_chat_template"  # Text format 1 has this in place of the last three.
STOP_STRINGS = "opkiln_stop_strings"  # The model's own, beside those that a user gives.
# Before the name of each field of Penalties that is not idle, as in opkiln_repetition_penalty.
PENALTY_PREFIX = "opkiln_"
WHY_NOT_FUSED = "opkiln_why_not_fused"
# How far the state can go back from the furthest position, if not any way. Then the second is there
# too: how many bytes at the start of the state set that limit, and belong in a snapshot.
MAX_REWIND = "opkiln_max_rewind"
FLEETING_BYTES = "opkiln_fleeting_bytes"
