"""What saving and restoring share: pytrees, items, kinds of leaf, shardings and devices."""
