import asyncio
import atexit
import os
import sys
import threading
from functools import cache

_starting = threading.Lock()


def new_loop() -> asyncio.AbstractEventLoop:
    """uvloop, unless this is Windows or FEDCORE_LOOP=asyncio asks for the standard loop."""
    if sys.platform == "win32" or os.environ.get("FEDCORE_LOOP") == "asyncio":
        return asyncio.SelectorEventLoop()
    import uvloop

    return uvloop.new_event_loop()


def background_loop() -> asyncio.AbstractEventLoop:
    """The loop that carries every site of this process. A forked child gets its own."""
    with _starting:
        return _loop_of(os.getpid())


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    loop = new_loop()
    thread = threading.Thread(target=loop.run_forever, name="fedcore-network", daemon=True)
    thread.start()

    @atexit.register
    def stop() -> None:
        # A daemon thread that is inside torch when Python ends, freeing a tensor say, aborts the process.
        if os.getpid() == process:
            loop.call_soon_threadsafe(loop.stop)
            thread.join(timeout=10)

    return loop
