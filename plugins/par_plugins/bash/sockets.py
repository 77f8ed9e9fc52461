"""A seccomp filter that leaves a command only such sockets as its network namespace confines.

A namespace does not confine a Unix socket, which can lie in any folder that the command sees, and appear at any time.
"""

import struct

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_CALL, _ARCHITECTURE, _FAMILY, _TYPE = 0, 4, 16, 24
"""Offsets in the kernel's `seccomp_data`. The last two are a call's first arguments."""
_CALLS = {0xC000003E: (41, 53), 0xC00000B7: (198, 199)}
"""The numbers of `socket` and `socketpair` on x86-64 and on ARM64."""
_IO_URING_SETUP, _FIRST_X32_CALL = 425, 0x40000000
"""Both are other ways to make a socket."""
_INET, _INET6, _NETLINK = 2, 10, 16
_STREAM, _SEQPACKET, _TYPE_MASK = 1, 5, 0xF


def _do(code: int, value: int, *then: bytes) -> bytes:
    """One instruction. A condition that fails skips `then`."""
    body = b"".join(then)
    return struct.pack("=HBBI", code, 0, len(body) // 8, value) + body


_ALLOW, _REFUSE, _KILL = (_do(_RETURN, action) for action in (0x7FFF0000, 0x00050001, 0x80000000))


def _only(*values: int) -> bytes:
    return b"".join(_do(_IF_EQUAL, value, _ALLOW) for value in values) + _REFUSE


def _rules(socket: int, socketpair: int) -> bytes:
    return (
        _do(_LOAD, _CALL)
        + _do(_IF_AT_LEAST, _FIRST_X32_CALL, _REFUSE)
        + _do(_IF_EQUAL, _IO_URING_SETUP, _REFUSE)
        + _do(_IF_EQUAL, socket, _do(_LOAD, _FAMILY), _only(_INET, _INET6, _NETLINK))
        # One of a pair of datagram sockets could still send to any address.
        + _do(_IF_EQUAL, socketpair, _do(_LOAD, _TYPE), _do(_AND, _TYPE_MASK), _only(_STREAM, _SEQPACKET))
        + _ALLOW
    )


FILTER = (
    _do(_LOAD, _ARCHITECTURE)
    + b"".join(_do(_IF_EQUAL, architecture, _rules(*calls)) for architecture, calls in _CALLS.items())
    + _KILL
)
