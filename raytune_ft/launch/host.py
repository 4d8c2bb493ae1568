"""The process that holds a private Ray for as long as its standard input stays open.

It runs in a session of its own, so Ctrl-C doesn't reach Ray while a checkpoint is being written, and the pipe closes
however the driver ends, so even a killed driver leaves nothing behind.
"""

import os
import shutil
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil

_OBJECT_STORE_BYTES = 200 << 20  # only prompts and rewards pass through it
_ERROR_CHARACTERS = 2000


def main() -> None:
    scratch = Path(sys.argv[1])
    to_driver = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    started = threading.Event()

    def end_with_the_pipe() -> None:
        """In a thread, since Ray's start can hang where its raylet has died."""
        sys.stdin.read()
        if not started.is_set():
            for file in scratch.glob("session_latest/logs/*.err"):
                sys.stderr.write(file.read_text(errors="replace")[:_ERROR_CHARACTERS])
        _end_all_that_we_started()
        shutil.rmtree(scratch, ignore_errors=True)
        sys.stderr.flush()
        os._exit(0)  # Ray's own exit hooks would wait for the processes that are gone

    watcher = threading.Thread(target=end_with_the_pipe)
    watcher.start()
    address = ""
    try:
        address = _start_ray(str(scratch))
        started.set()
    except Exception:
        traceback.print_exc()
    with suppress(OSError):
        print(address, file=to_driver, flush=True)
    watcher.join()


def _start_ray(scratch: str) -> str:
    import ray
    from ray._private.node import Node

    # The dashboard's process asks cloud metadata services where it is, even with the dashboard and usage statistics
    # off, so it isn't started at all. `patch.object` fails if Ray ever renames the method.
    with mock.patch.object(Node, "start_api_server"):
        context = ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _node_ip_address="127.0.0.1",
            _temp_dir=scratch,
        )
    return str(context.address_info["gcs_address"])


def _end_all_that_we_started() -> None:
    ours = set(psutil.Process().children(recursive=True))
    for process in psutil.process_iter():  # and those whose parent has already died
        with suppress(OSError):
            if process.pid != os.getpid() and os.getsid(process.pid) == os.getpid():
                ours.add(process)
    for process in ours:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(psutil.Process().children(), timeout=10)


if __name__ == "__main__":
    main()
