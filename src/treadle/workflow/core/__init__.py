"""A run as data: its records, the state that they build, and its ledger. Nothing here is async."""
