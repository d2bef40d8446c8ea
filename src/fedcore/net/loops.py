import asyncio
import os
import sys


def new_loop() -> asyncio.AbstractEventLoop:
    """uvloop, unless this is Windows or FEDCORE_LOOP=asyncio asks for the standard loop."""
    if sys.platform == "win32" or os.environ.get("FEDCORE_LOOP") == "asyncio":
        return asyncio.SelectorEventLoop()
    import uvloop

    return uvloop.new_event_loop()
