"""Reading and writing config files, within limits on their size and on what they may run."""
