"""A one-way pipe between the same rank of two runs."""

import contextlib
import pickle
import socket
import struct
from typing import Literal

import numpy as np

_HEADER = struct.Struct("!Q")
_SMALL = 1 << 16


class Link:
    """Either end may go away at any time; the other then carries on alone."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self.activity: Literal["sending", "receiving"] | None = None
        self.is_open = True

    def send(self, message: object) -> None:
        if not self.is_open:
            return
        parts: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            """A large array goes out of band, straight from its own memory."""
            if buffer.raw().nbytes > _SMALL:
                parts.append(buffer.raw())
            return buffer.raw().nbytes <= _SMALL

        body = pickle.dumps(message, protocol=5, buffer_callback=is_small)
        head = pickle.dumps((body, [part.nbytes for part in parts]))
        self.activity = "sending"
        try:
            self._socket.sendall(_HEADER.pack(len(head)) + head)
            for part in parts:
                self._socket.sendall(part)
        except OSError:
            self.close()
        self.activity = None

    def receive(self) -> object | None:
        """The next message, or None once the other end has gone."""
        if not self.is_open:
            return None
        self.activity = "receiving"
        try:
            body, sizes = pickle.loads(self._read(*_HEADER.unpack(self._read(_HEADER.size))))
            message: object = pickle.loads(body, buffers=[self._read(size) for size in sizes])
        except (EOFError, OSError):
            self.close()
            return None
        finally:
            self.activity = None
        return message

    def close(self) -> None:
        self.is_open = False
        # Unlike closing, this takes effect even if a data loader's forks hold the socket.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self, size: int) -> memoryview:
        data = view = np.empty(size, np.uint8).data  # A bytearray would be filled with zeros first.
        while view:
            if not (count := self._socket.recv_into(view, len(view), socket.MSG_WAITALL)):
                raise EOFError
            view = view[count:]
        return data
