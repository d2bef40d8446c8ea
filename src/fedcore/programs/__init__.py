"""Programs: what the server does, written against a port so that they know no socket and no clock."""
