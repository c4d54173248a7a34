"""Works out what a `DataLoader` will give, without disturbing it."""
