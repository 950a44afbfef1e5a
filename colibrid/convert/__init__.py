"""`pull`, `mirror` and `verify`: the long work on a model's files. It runs in the command's own process."""
