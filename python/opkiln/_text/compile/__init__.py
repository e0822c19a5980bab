"""Compiles a tokenizer into the tables that src/text reads."""
