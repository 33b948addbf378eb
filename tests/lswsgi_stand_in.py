"""Serves app.py as LiteSpeed's lswsgi does, in the ways that matter to background work.

It keeps the interpreter lock between requests, forks its worker without Python's hooks, and
closes a response before it finishes sending it.
"""

import ctypes
import os
import select
import socket
import struct
import sys
import wsgiref.util

with_the_lock = ctypes.PyDLL(None)


def serve(listener, application):
    waiting = ctypes.create_string_buffer(struct.pack("ihh", listener.fileno(), select.POLLIN, 0))
    while True:
        with_the_lock.poll(waiting, 1, -1)
        with listener.accept()[0] as client:
            if request := client.recv(65536).split():
                client.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + answer(application, *request[:2]))


def answer(application, method, path):
    path, _, query = path.decode().partition("?")
    environ = {"REQUEST_METHOD": method.decode(), "PATH_INFO": path, "QUERY_STRING": query}
    wsgiref.util.setup_testing_defaults(environ)
    response = application(environ, lambda *head: None)
    body = b"".join(response)
    getattr(response, "close", bool)()
    return body


if __name__ == "__main__":
    port, sys.argv = int(sys.argv[1]), ["lswsgi"]
    sys.path.insert(0, os.getcwd())
    from app import application

    listener = socket.create_server(("127.0.0.1", port))
    if with_the_lock.fork() == 0:
        with_the_lock.prctl(1, 9)  # die with the parent
        serve(listener, application)
    os.wait()
