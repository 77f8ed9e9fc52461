"""The errors of httpcore, in which every route reports. It is imported only once one is needed, as that is slow."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from httpcore import ConnectError as ConnectError
    from httpcore import ConnectTimeout as ConnectTimeout
    from httpcore import LocalProtocolError as LocalProtocolError
    from httpcore import ReadError as ReadError
    from httpcore import ReadTimeout as ReadTimeout
    from httpcore import RemoteProtocolError as RemoteProtocolError
    from httpcore import WriteError as WriteError
else:

    def __getattr__(name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(import_module("httpcore"), name)
