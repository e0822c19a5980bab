"""Records calls of declared ops as a graph, and stores or runs it."""
