"""Serves gs://bucket on loopback, refuses gs://private, and prints a line for each request.

This is `gcp-storage-emulator`, with the parts of Cloud Storage that it lacks and TensorStore or gcsfs need.
"""

import functools
import sys
from http import HTTPStatus
from http.server import HTTPServer
from typing import Any

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import buckets, objects
from gcp_storage_emulator.storage import Storage

_BUCKET = "bucket"
_MOVE = (
    r"/storage/v1/b/(?P<bucket_name>(?P<dest_bucket_name>[^/]+))"
    r"/o/(?P<object_id>[^/]+)/moveTo/o/(?P<dest_object_id>[^/]+)"
)


def with_generations(handler: Any) -> Any:
    """TensorStore's transactions are conditional requests."""

    def handle(request: server.Request, response: server.Response, storage: Storage) -> None:
        query = {key: values[0] for key, values in request.query.items()}
        try:
            name = request.params.get("object_id") or query.get("name")
            generation = storage.get_file_obj(_BUCKET, name)["generation"]
        except NotFound:
            generation = "0"
        if generation == "0" and request.method != server.POST:
            response.status = HTTPStatus.NOT_FOUND
        elif query.get("ifGenerationMatch", generation) != generation:
            _ = request.data  # A connection that closes on an unread body is reset.
            response.status = HTTPStatus.PRECONDITION_FAILED
        elif query.get("ifGenerationNotMatch") == generation:
            response.status = HTTPStatus.NOT_MODIFIED
        else:
            response["x-goog-generation"] = generation
            handler(request, response, storage)

    return handle


def move(request: server.Request, response: server.Response, storage: Storage) -> None:
    objects.copy(request, response, storage)
    if response.status == HTTPStatus.OK:
        objects.delete(request, response, storage)


def refuse(_: server.Request, response: server.Response, __: Storage) -> None:
    response.status = HTTPStatus.UNAUTHORIZED
    response.json({"error": {"code": response.status, "message": "Anonymous caller has no access."}})


class Handler(server.RequestHandler):
    def log_message(self, template: str, *values: object) -> None:
        print(template % values, flush=True)


class Server(HTTPServer):
    request_queue_size = 1024

    def handle_error(self, *connection: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # gcsfs races two requests, and drops one.
            super().handle_error(*connection)


if __name__ == "__main__":
    for _, handlers in server.HANDLERS:
        for method, handler in handlers.items():
            if handler in (objects.get, objects.download, objects.insert, objects.delete):
                handlers[method] = with_generations(handler)
    server.HANDLERS = (
        (_MOVE, {server.POST: move}),
        (".*/b/private/.*", {server.GET: refuse}),
        *server.HANDLERS,
    )
    storage = Storage(use_memory_fs=True)
    buckets.create_bucket(_BUCKET, storage)
    Server(("127.0.0.1", int(sys.argv[1])), functools.partial(Handler, storage)).serve_forever()
