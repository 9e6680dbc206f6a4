"""A small Schema Registry on loopback: the endpoints that the tested clients use."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class SchemaRegistry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas = []
        self.subjects = {}
        self.context_schemas = {}  # by unqualified subject and id, outside the default context
        self.authorization = None  # the header that every request must carry
        self.outage = None  # the status and body of every response, if set
        self.request_count = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def register_schema(self, subject, entry):
        if entry not in self.schemas:
            self.schemas.append(entry)
        self.subjects.setdefault(subject, []).append(entry)
        return self.schemas.index(entry) + 1

    def route_request(self, path, request_body):
        url = urlsplit(path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        match [unquote(part) for part in url.path.strip("/").split("/")]:
            case ["subjects", subject, "versions"] if request_body:
                schema_id = self.register_schema(subject, request_body)
                return 200, {"id": schema_id, "guid": str(uuid.UUID(int=schema_id))}
            case ["subjects", subject] if request_body in self.subjects.get(subject, ()):
                version = self.subjects[subject].index(request_body) + 1
                schema_id = self.schemas.index(request_body) + 1
                return 200, request_body | {"subject": subject, "id": schema_id, "version": version}
            case ["subjects", subject, "versions", version] if subject in self.subjects:
                return 200, _format_schema(self.subjects[subject][int(version) - 1], query)
            case ["schemas", "ids", schema_id] if entry := self.context_schemas.get(
                (query.get("subject"), int(schema_id))
            ):
                return 200, entry
            case ["schemas", "ids", schema_id] if 0 < int(schema_id) <= len(self.schemas):
                return 200, _format_schema(self.schemas[int(schema_id) - 1], query)
            case ["schemas", "guids", guid] if 0 < uuid.UUID(guid).int <= len(self.schemas):
                return 200, _format_schema(self.schemas[uuid.UUID(guid).int - 1], query)
            case ["schemas", "ids" | "guids", _]:
                return 404, {"error_code": 40403, "message": "Schema not found"}
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}


def _format_schema(entry, query):
    if entry.get("schemaType") == "PROTOBUF" and query.get("format") != "serialized":
        return entry | {"schema": 'syntax = "proto3";'}  # A registry returns source by default.
    return entry


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry = self.server
        registry.request_count += 1
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if registry.outage:
            status, response = registry.outage
        elif registry.authorization not in (None, self.headers["Authorization"]):
            status, response = 401, {"error_code": 401, "message": "Unauthorized"}
        else:
            status, response = registry.route_request(
                self.path, request_body and json.loads(request_body)
            )
        body = response if isinstance(response, bytes) else json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass
