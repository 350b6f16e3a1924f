"""The `serve` command: OpenRLHF's /get_reward, vLLM's /classify, and /health."""

import asyncio
import hmac
import ipaddress
import json
import os
import socket
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
lazy from fastapi import FastAPI, HTTPException, Request

from launcher import console
from launcher.errors import UserError, optional_import
from launcher.runtime.world import World
from recipes.common.data.rows import BrokenRow, as_text
from recipes.common.text.messages import chat_of, required_messages
from recipes.reward.commands.batcher import Batcher
from recipes.reward.data.encoding import Encoded
from recipes.reward.data.records import Text
from recipes.reward.model import RewardModel
from recipes.reward.settings import ServeSettings

TOKEN_VARIABLE = "REWARD_SERVER_TOKEN"


def _strings(value: Any, name: str) -> list[Text]:
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list) or not all(isinstance(item, str) for item in values):
        raise BrokenRow(f"`{name}` should be a string or a list of strings")
    return [as_text(item, name) for item in values]


def _classify_texts(body: dict[str, Any]) -> list[Text]:
    if not isinstance(body.get("use_activation"), bool | None):
        raise BrokenRow("`use_activation` should be true or false")
    if body.get("messages") is None:
        return _strings(body.get("input"), "input")
    return [chat_of({"tools": body.get("tools")}, required_messages(body["messages"], "messages"))]


def create_app(model: RewardModel, settings: ServeSettings, token: str | None) -> Any:
    app, batcher = FastAPI(docs_url=None, redoc_url=None, openapi_url=None), Batcher(model)
    queued = 0

    async def read_body(request: Request) -> dict[str, Any]:
        offered = request.headers.get("authorization", "")
        if token and not hmac.compare_digest(offered.encode(), f"Bearer {token}".encode()):
            raise HTTPException(401, "Send the header `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > settings.max_body_bytes:
                raise HTTPException(413, f"The body is over {settings.max_body_bytes:,} bytes. Send fewer texts.")
        try:
            parsed = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"The body is not JSON: {error}") from error
        if not isinstance(parsed, dict):
            raise HTTPException(400, "The body should be a JSON object.")
        return parsed

    async def run(find_texts: Callable[[], list[Text]]) -> tuple[list[Encoded], list[Tensor]]:
        nonlocal queued
        admitted = 0
        try:
            texts = find_texts()
            if len(texts) > settings.max_queue:
                raise HTTPException(413, f"A request may hold {settings.max_queue:,} texts.")
            if queued + len(texts) > settings.max_queue:
                raise HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})
            admitted = len(texts)
            queued += admitted
            encoded = await asyncio.to_thread(model.encode, texts)
            return encoded, await asyncio.wrap_future(batcher.submit(encoded))
        except (BrokenRow, UnicodeError, RecursionError) as error:
            raise HTTPException(400, ascii(str(error))[1:-1]) from error
        finally:
            queued -= admitted

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "queued": queued}

    @app.post("/get_reward")
    async def get_reward(request: Request) -> dict[str, Any]:
        body = await read_body(request)
        encoded, outputs = await run(lambda: _strings(body.get("query"), "query"))
        rewards = [model.rewards(output, settings.standardize)[-1] for output in outputs]
        cut = [float(text.truncated) for text in encoded]
        return {"rewards": rewards, "scores": rewards, "extra_logs": {}} | ({"truncated": cut} if any(cut) else {})

    @app.post("/classify")
    async def classify(request: Request) -> dict[str, Any]:
        body = await read_body(request)
        encoded, outputs = await run(lambda: _classify_texts(body))
        data = []
        for index, (text, output) in enumerate(zip(encoded, outputs, strict=True)):
            reward = torch.tensor(model.rewards(output, settings.standardize)[-1:])
            probs = (reward if body.get("use_activation") is False else reward.sigmoid()).tolist()
            data.append({"index": index, "label": "reward", "probs": probs, "num_classes": 1})
            data[-1] |= {"truncated": True} if text.truncated else {}
        tokens = sum(len(text.ids) for text in encoded)
        return {
            "id": f"classify-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": os.path.basename(settings.run),
            "data": data,
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        }

    return app


def _listen(settings: ServeSettings, token: str | None) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        if not token and not ipaddress.ip_address(address[0]).is_loopback:
            raise UserError(f"Other machines could reach {settings.host}, so it needs a token. Set {TOKEN_VARIABLE}.")
        listener = socket.create_server(address[:2], family=family, backlog=2048)  # type: ignore[arg-type]
    except OSError as error:
        raise UserError(f"Cannot listen on {settings.host}:{settings.port}: {error}. See --host and --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(settings: ServeSettings, world: World) -> None:
    optional_import("fastapi", "fastapi uvicorn")
    uvicorn = optional_import("uvicorn", "uvicorn")
    token = settings.token or os.environ.get(TOKEN_VARIABLE)
    with _listen(settings, token) as listener:
        model = RewardModel.for_command(settings, world)
        model.check_standardize(settings.standardize)
        console.say(f"Serving on http://{settings.host}:{listener.getsockname()[1]}")
        config = uvicorn.Config(create_app(model, settings, token), log_level="warning", timeout_keep_alive=75)
        uvicorn.Server(config).run(sockets=[listener])
