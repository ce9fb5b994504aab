"""A FastAPI route that reads the body and does nothing: what the framework alone costs."""

import argparse

import uvicorn
from fastapi import FastAPI, Request, Response


async def empty(request: Request) -> Response:
    await request.body()
    return Response(b"{}", media_type="application/json")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in ("--host", "--port", "--tls-cert", "--tls-key"):
        parser.add_argument(flag)
    given, app = parser.parse_args(), FastAPI()
    app.add_route("/{path:path}", empty, ["GET", "POST"])
    uvicorn.run(
        app,
        host=given.host,
        port=int(given.port),
        ssl_certfile=given.tls_cert,
        ssl_keyfile=given.tls_key,
        access_log=False,
    )
