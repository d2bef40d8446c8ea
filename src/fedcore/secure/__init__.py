"""Secure aggregation: the server learns a sum, and none of its terms."""
