"""Local rules for sites that differ. docs/personal.md says when to use each."""
