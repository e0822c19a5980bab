"""A file for each kind of mixer: what a block does between its norm and its residual."""
