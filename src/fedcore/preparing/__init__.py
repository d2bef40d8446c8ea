"""Federated preparation: what a site tells, what the server makes of it, and the encoding that results."""
