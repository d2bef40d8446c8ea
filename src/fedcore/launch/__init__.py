"""Putting the parts together: a server, a site, or both on one machine."""
