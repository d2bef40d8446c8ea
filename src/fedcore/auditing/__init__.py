"""Checking a ledger, with nothing of the server's but its folder."""
