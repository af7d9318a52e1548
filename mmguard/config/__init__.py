"""Read, walk, compare and write configs. Nothing here runs a config or needs torch."""
