"""The part of Google Cloud Storage's JSON API that ckptkeeper uses, as a WSGI application.

The emulators on PyPI ignore `ifGenerationMatch` and do not page, which are the very things to be tested.
"""

import base64
import itertools
import json
import re
import time
from datetime import UTC, datetime
from urllib.parse import unquote

from fastcrc import crc32
from werkzeug import Request, Response
from werkzeug.exceptions import HTTPException, abort

_PATH = re.compile(
    r"(?:/upload|/download)?/storage/v1/b(?:/(?P<bucket>[^/]+)(?P<kind>/o|/folders)?)?"
    r"(?:/(?P<name>[^/]+)(?:/rewriteTo/b/[^/]+/o/(?P<copy>[^/]+))?)?"
)


class GcsEmulator:
    def __init__(self):
        self.buckets, self.uploads, self.generations = {}, {}, itertools.count(1)
        self.page_size = 1000
        self.folders = {}
        """For each bucket with a hierarchical namespace, its folders."""
        self.written_at, self.throttled, self.limits_rewrites = {}, [], False

    def __call__(self, environ, start_response):
        try:
            response = self.answer(Request(environ))
        except HTTPException as error:
            response = reply({"error": {"code": error.code, "message": error.name}}, error.code)
        return response(environ, start_response)

    def answer(self, request):
        path = _PATH.fullmatch(request.environ["RAW_URI"].partition("?")[0]) or abort(400)
        if not path["bucket"]:
            self.buckets[request.json["name"]] = {}
            if request.json.get("hierarchicalNamespace"):
                self.folders[request.json["name"]] = set()
            return reply(request.json)
        if (objects := self.buckets.get(path["bucket"])) is None:
            abort(404)
        if path["kind"] == "/folders":
            return self.answer_about_folders(path["bucket"], unquote(path["name"] or ""), request.args)
        if not path["name"]:
            return self.list(objects, request.args) if request.method == "GET" else self.upload(objects, request)
        name = unquote(path["name"])
        data, about = objects.get(name) or abort(404)
        if path["copy"]:
            require(objects, name, request.args, "ifSourceGenerationMatch")
            size = about["size"]
            copied = self.store(objects, unquote(path["copy"]), data, request.args)
            return reply({"done": True, "totalBytesRewritten": size, "objectSize": size, "resource": copied})
        require(objects, name, request.args)
        if request.method == "DELETE":
            del objects[name]
            return Response(status=204)
        if request.args.get("alt") != "media":
            return reply(about)
        response = Response(data, headers={"x-goog-generation": about["generation"]})
        return response.make_conditional(request, accept_ranges=True, complete_length=len(data))

    def answer_about_folders(self, bucket, name, query):
        if (folders := self.folders.get(bucket)) is None:
            abort(409)
        if name:
            if name not in folders:
                abort(404)
            if any(other.startswith(name) for other in {*folders, *self.buckets[bucket]} - {name}):
                abort(409)
            folders.remove(name)
            return Response(status=204)
        names = sorted(one for one in folders if one.startswith(query["prefix"]) and one > query.get("pageToken", ""))
        more = {"nextPageToken": names[self.page_size - 1]} if len(names) > self.page_size else {}
        return reply({"items": [{"name": one} for one in names[: self.page_size]], **more})

    def list(self, objects, query):
        prefix, delimiter, found = query.get("prefix", ""), query.get("delimiter"), {}
        for name in sorted(name for name in objects if name.startswith(prefix)):
            cut = name.find(delimiter, len(prefix)) + 1 if delimiter else 0
            found[name[:cut] or name] = None if cut else objects[name][1]
        after = bytes.fromhex(query.get("pageToken", "")).decode()
        names = [name for name in found if name > after]
        page = names[: self.page_size]
        more = {"nextPageToken": page[-1].encode().hex()} if len(names) > len(page) else {}
        items, prefixes = [found[name] for name in page if found[name]], [name for name in page if not found[name]]
        return reply({"items": items, "prefixes": prefixes, **more})

    def upload(self, objects, request):
        query, body = request.args, request.get_data()
        if query["uploadType"] == "media":
            return reply(self.store(objects, query["name"], body, query))
        if request.method == "POST":
            self.uploads[key := str(next(self.generations))] = json.loads(body)["name"], bytearray()
            return Response(headers={"Location": f"{request.url}&upload_id={key}"})
        name, data = self.uploads[query["upload_id"]]
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", request.headers["Content-Range"])
        if len(data) == int(span[2]) and name in objects:  # a finished upload says so again
            return reply(objects[name][1])
        data[int(span[1]) :] = body
        if len(data) < int(span[2]):
            return Response(status=308, headers={"Range": f"bytes=0-{len(data) - 1}"})
        return reply(self.store(objects, name, bytes(data), query))

    def store(self, objects, name, data, query):
        require(objects, name, query)
        if self.limits_rewrites and time.monotonic() - self.written_at.get(name, -1) < 1:
            self.throttled.append(name)
            abort(429)
        self.written_at[name] = time.monotonic()
        for bucket, folders in self.folders.items():
            if self.buckets[bucket] is objects:
                folders |= {name[: slash.end()] for slash in re.finditer("/", name)}
        about = {
            "name": name,
            "size": str(len(data)),
            "generation": str(next(self.generations)),
            "updated": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "crc32c": base64.b64encode(crc32.iscsi(data).to_bytes(4, "big")).decode(),
        }
        objects[name] = data, about
        return about


def require(objects, name, query, condition="ifGenerationMatch"):
    generation = objects[name][1]["generation"] if name in objects else "0"
    if query.get(condition, generation) != generation:
        abort(412)


def reply(value, status=200):
    return Response(json.dumps(value), status, mimetype="application/json")
