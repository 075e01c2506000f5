"""Laws that come from comparing draws: extremes, first events, sorting and selection."""
