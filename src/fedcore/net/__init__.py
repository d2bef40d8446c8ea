"""The transport: TLS 1.3 over asyncio, for the server and for sites."""
