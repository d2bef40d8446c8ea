"""The byte format, with no I/O. docs/protocol.md describes it."""
