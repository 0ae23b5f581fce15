"""Parses and computes for the stand-ins, in the test's process, where onnxruntime is warm."""

import atexit
import functools
import pickle
import socketserver
import tempfile
import threading
import traceback

from tests.standins import arithmetic, parsing
from tests.standins.reading import Refusal

_TASKS = {"parse": parsing.parse, "compute": arithmetic.compute}


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        task, arguments = pickle.load(self.rfile)
        try:
            reply = (None, _TASKS[task](**arguments))
        except Refusal as refusal:
            reply = (str(refusal), None)
        except Exception:
            reply = (f"The stand-in itself broke: {traceback.format_exc()!r}", None)
        self.wfile.write(pickle.dumps(reply, protocol=4))


@functools.cache
def address():
    """A socket in a folder that only this user can enter."""
    folder = tempfile.TemporaryDirectory(prefix="standin-", dir="/tmp")
    atexit.register(folder.cleanup)
    server = socketserver.UnixStreamServer(f"{folder.name}/socket", _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address
