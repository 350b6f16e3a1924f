"""Other tools' exports and public data sets, declared as a way to the usual columns."""
