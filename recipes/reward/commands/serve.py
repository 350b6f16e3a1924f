"""The `serve` command: OpenRLHF's /get_reward, vLLM's /classify and /v1 routes, and /health."""

import asyncio
import base64
import hmac
import ipaddress
import json
import os
import socket
import struct
import time
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import torch
lazy from fastapi import FastAPI, HTTPException, Request

from launcher import console
from launcher.errors import UserError, optional_import
from launcher.runtime.world import World
from recipes.common.data.rows import BrokenRow
from recipes.common.feedback.records import Text
from recipes.reward.commands.batcher import Batcher
from recipes.reward.commands.request_texts import Rollouts, strings, vllm_texts
from recipes.reward.model import RewardModel
from recipes.reward.settings import ServeSettings

TOKEN_VARIABLE = "REWARD_SERVER_TOKEN"
ACTIVATION_FIELDS = ("use_activation", "activation", "softmax")  # vLLM's names over time; verl sends the second
CLIENT_GONE = 499  # nginx's status for it; nobody reads the reply


@dataclass(frozen=True)
class Scored:
    reward: float
    tokens: int
    truncated: bool


def _wants_sigmoid(body: dict[str, Any]) -> bool:
    given = [body[name] for name in ACTIVATION_FIELDS if body.get(name) is not None]
    if not all(isinstance(value, bool) for value in given) or len(set(given)) > 1:
        raise HTTPException(400, "`use_activation` and `activation` should be true or false, and agree.")
    return all(given)


async def _while_connected[T](request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Once the body is read, the only message that can still come is that the client has gone."""
    working, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, gone), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise HTTPException(CLIENT_GONE)
        return working.result()
    finally:
        working.cancel()
        gone.cancel()


class Service:
    def __init__(self, model: RewardModel, settings: ServeSettings, token: str | None) -> None:
        self.model, self.settings, self.token = model, settings, token
        self.batcher, self.rollouts = Batcher(model), Rollouts(model.rows)
        self.name, self.started = os.path.basename(settings.run), int(time.time())
        self.queued = 0

    def _authorize(self, request: Request) -> None:
        offered = request.headers.get("authorization", "")
        if self.token and not hmac.compare_digest(offered.encode(), f"Bearer {self.token}".encode()):
            raise HTTPException(401, "Send the header `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})

    async def _body(self, request: Request) -> dict[str, Any]:
        self._authorize(request)
        body, more, limit = bytearray(), True, self.settings.max_body_bytes
        while more:
            if (message := await request.receive())["type"] == "http.disconnect":
                raise HTTPException(CLIENT_GONE)
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > limit:
                raise HTTPException(413, f"The body is over {limit:,} bytes. Send fewer texts.")
        try:
            parsed = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"The body is not JSON: {error}") from error
        if not isinstance(parsed, dict):
            raise HTTPException(400, "The body should be a JSON object.")
        return parsed

    async def _score(self, find_texts: Callable[[], list[Text]]) -> list[Scored]:
        admitted, limit = 0, self.settings.max_queue
        try:
            texts = find_texts()
            if len(texts) > limit:
                raise HTTPException(413, f"A request may hold {limit:,} texts.")
            if self.queued + len(texts) > limit:
                raise HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})
            admitted = len(texts)
            self.queued += admitted
            encoded = await asyncio.to_thread(lambda: self.model.encode([*map(self.rollouts.resolved, texts)]))
            outputs = await asyncio.wrap_future(self.batcher.submit(encoded))
        except (BrokenRow, UnicodeError, RecursionError) as error:
            raise HTTPException(400, ascii(str(error))[1:-1]) from error
        finally:
            self.queued -= admitted
        return [
            Scored(self.model.rewards(output, self.settings.standardize)[-1], len(text.ids), text.truncated)
            for text, output in zip(encoded, outputs, strict=True)
        ]

    async def _vllm_reply(
        self, request: Request, body: dict[str, Any], kind: str, fields: Callable[[float], dict[str, Any]]
    ) -> dict[str, Any]:
        scored = await _while_connected(request, self._score(lambda: vllm_texts(body)))
        tokens = sum(text.tokens for text in scored)
        return {
            "id": f"{kind}-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": self.name,
            "data": [
                {"index": index} | fields(text.reward) | ({"truncated": True} if text.truncated else {})
                for index, text in enumerate(scored)
            ],
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        }

    async def health(self) -> dict[str, Any]:
        return {"status": "ok", "queued": self.queued}

    async def models(self, request: Request) -> dict[str, Any]:
        self._authorize(request)
        card = {"id": self.name, "object": "model", "created": self.started, "owned_by": "reward-launcher"}
        return {"object": "list", "data": [card | {"max_model_len": self.model.rows.max_length}]}

    async def get_reward(self, request: Request) -> dict[str, Any]:
        body = await self._body(request)
        scored = await _while_connected(request, self._score(lambda: strings(body.get("query"), "query")))
        rewards, cut = [text.reward for text in scored], [float(text.truncated) for text in scored]
        return {"rewards": rewards, "scores": rewards, "extra_logs": {}} | ({"truncated": cut} if any(cut) else {})

    async def classify(self, request: Request) -> dict[str, Any]:
        body = await self._body(request)
        squash = _wants_sigmoid(body)

        def fields(reward: float) -> dict[str, Any]:
            value = torch.tensor(reward).sigmoid().item() if squash else reward
            return {"label": "reward", "probs": [value], "num_classes": 1}

        return await self._vllm_reply(request, body, "classify", fields)

    async def embeddings(self, request: Request) -> dict[str, Any]:
        """The embedding is the reward alone, which is how verl reads one from an SGLang server."""
        body = await self._body(request)
        if (form := body.get("encoding_format") or "float") not in ("float", "base64"):
            raise HTTPException(400, "`encoding_format` should be float or base64.")

        def fields(reward: float) -> dict[str, Any]:
            vector = [reward] if form == "float" else base64.b64encode(struct.pack("<f", reward)).decode()
            return {"object": "embedding", "embedding": vector}

        return await self._vllm_reply(request, body, "embd", fields)


def create_app(model: RewardModel, settings: ServeSettings, token: str | None) -> Any:
    app, service = FastAPI(docs_url=None, redoc_url=None, openapi_url=None), Service(model, settings, token)
    app.get("/health")(service.health)
    app.get("/v1/models")(service.models)
    app.post("/get_reward")(service.get_reward)
    app.post("/classify")(service.classify)
    app.post("/v1/classify")(service.classify)
    app.post("/v1/embeddings")(service.embeddings)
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
