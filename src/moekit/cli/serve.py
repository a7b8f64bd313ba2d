import os
import signal
from typing import Annotated

import typer
from typer import Context

from moekit import DEFAULT_MODEL
from moekit.cli import options as o
from moekit.cli.model_options import ModelOptions


def serve(
    command: Context,
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    context: o.ContextLength = None,
    threads: o.Threads = None,
    memory: o.Memory = None,
    expert_parallel: o.ExpertParallel = 1,
    tensor_parallel: o.TensorParallel = 1,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            help="Require this bearer token. May be repeated, and each key has its own prefix "
            "cache. By default, the keys in MOEKIT_API_KEY, separated by spaces."
        ),
    ] = None,
    no_api_key: Annotated[
        bool,
        typer.Option(
            "--no-api-key", help="Let anyone in, even on an address that is not loopback."
        ),
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(help="Let pages from this origin, or *, call the API. May be repeated."),
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, help="Answers that may be running or waiting. More get 429.")
    ] = 512,
    shutdown_timeout: Annotated[
        float,
        typer.Option(min=0, max=86400, help="Seconds that running requests get after SIGTERM."),
    ] = 20,
    expert_metrics: Annotated[
        bool,
        typer.Option(
            "--expert-metrics",
            help="Count each expert's tokens in /metrics. Any client can infer others' text from "
            "those counts.",
        ),
    ] = False,
    speculate: o.Speculate = True,
) -> None:
    """Serve an OpenAI-compatible API, and a chat page."""
    from moekit.server.auth import API_KEY_ENV_VAR, AccessPolicy
    from moekit.server.launcher import bind_socket, run_server

    # Typer would take an empty variable for one that is not set, and the server would run open.
    if not api_key and API_KEY_ENV_VAR in os.environ:
        api_key = os.environ[API_KEY_ENV_VAR].split() or [""]
    # As a container's first process, it would otherwise ignore the signal while the model loads.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    loading = ModelOptions.from_context(command).continue_on_driver()
    with bind_socket(host, port) as socket:
        access = AccessPolicy.from_options(
            socket.getsockname()[0], api_key or [], no_api_key, allow_origin or []
        )
        from moekit.server.app import create_app

        loader = loading.build_loader()
        loader.default_sampling_params = loader.default_sampling_params.with_overrides(
            speculate=speculate
        )
        app = create_app(loader.load(), adapter or model, access, max_queue, expert_metrics)
        run_server(app, socket, access, shutdown_timeout)
