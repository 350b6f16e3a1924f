"""One rank: the Accelerator, precision, and how forward passes are run."""
