"""A tamper-evident record of a run. docs/ledger.md has its format."""
