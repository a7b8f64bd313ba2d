"""The routes."""

import time
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from moekit.llm import LLM
from moekit.server.admission import AdmissionController
from moekit.server.auth import AccessPolicy, AuthMiddleware
from moekit.server.endpoint import CompletionEndpoint, ServerState
from moekit.server.errors import ApiError
from moekit.server.metrics import ServerMetrics
from moekit.server.protocol import ChatCompletionRequest, CompletionRequest
from moekit.server.responses import ChatChoiceEncoder, CompletionChoiceEncoder

PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'"
)


def create_app(
    llm: LLM, model: str, access: AccessPolicy, max_queue: int, expert_metrics: bool
) -> FastAPI:
    llm.engine.limit_step_latency()
    admission = AdmissionController(max_queue, has_several_keys=len(set(access.api_keys)) > 1)
    service = ServerState(llm, model, ServerMetrics(llm.engine, expert_metrics), admission)
    routes = [
        Route(
            "/v1/chat/completions",
            CompletionEndpoint(service, ChatCompletionRequest, ChatChoiceEncoder),
            methods=["POST"],
        ),
        Route(
            "/v1/completions",
            CompletionEndpoint(service, CompletionRequest, CompletionChoiceEncoder),
            methods=["POST"],
        ),
    ]
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.router.routes += routes
    app.add_middleware(AuthMiddleware, access=access)
    if access.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
        )
    page = files("moekit.server").joinpath("chat.html").read_text(encoding="utf-8")
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "moekit"}
    card |= {"max_model_len": llm.max_model_len, "layers": llm.config.num_layers}
    card |= {"experts": llm.config.num_experts, "experts_per_token": llm.config.top_k}

    @app.get("/")
    async def chat_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": PAGE_POLICY})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if failure := "A rank is lost" if llm.engine.runner.is_lost else llm.engine.last_error_type:
            return JSONResponse({"status": "failed", "error": failure}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def any_model(name: str) -> dict[str, Any]:
        return card

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"There is no {request.method} {request.url.path:.100}. "
            "POST to /v1/chat/completions or /v1/completions."
        )
        response = ApiError(error.status_code, message).to_response()
        response.headers.update(error.headers or {})
        return response

    return app
