"""Running the compiled solver for one fit or a sequence of penalties."""
