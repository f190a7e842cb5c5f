"""What the kernel says about a TCP socket."""

import socket
import struct


def carried(s: socket.socket) -> tuple[int, int]:
    """Returns the bytes that TCP has sent and received."""
    info = s.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
    return struct.unpack_from("Q", info, 200)[0], struct.unpack_from("Q", info, 128)[0]
