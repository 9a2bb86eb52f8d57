"""One module per command, with the public Python function that the command line calls."""
