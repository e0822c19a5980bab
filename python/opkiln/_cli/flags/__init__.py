"""Each subcommand's flags. Nothing here may import torch, so that ``--help`` is quick."""
