"""Vertical learning: parties hold different columns about the same people. See docs/vertical.md."""
