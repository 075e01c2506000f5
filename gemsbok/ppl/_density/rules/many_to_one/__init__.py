"""Laws of elementwise functions that lose information: folds, bins, pieces and remainders."""
