"""A save from start to finish: preflight, capture, and the background write, commit and prune."""
