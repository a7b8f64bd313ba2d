"""`moekit serve`: the OpenAI-compatible HTTP server."""

import os
import signal
from typing import Annotated

from typer import Option

from moekit.cli.model_options import ModelOptions
from moekit.cli.options import option_group
from moekit.cli.sampling_options import SpeculateFlag


@option_group("model_options", ModelOptions)
def serve(
    model_options: ModelOptions,
    host: Annotated[
        str,
        Option(help="Listen on this address. 0.0.0.0 accepts connections from other machines."),
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, help="Listen on this port. 0 picks a free one.")
    ] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(
            help="Require this bearer token. May be repeated, and each key has its own prefix "
            "cache. The default is the space-separated keys in MOEKIT_API_KEY."
        ),
    ] = None,
    no_api_key: Annotated[
        bool,
        Option(
            "--no-api-key",
            help="Accept requests without a key, even on an address that is not loopback.",
        ),
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        Option(
            help="Let web pages from this origin call the API (CORS). * allows any origin. May "
            "be repeated."
        ),
    ] = None,
    max_queue: Annotated[
        int,
        Option(
            min=1,
            help="The maximum number of completions that are running or waiting. Further "
            "requests get HTTP 429.",
        ),
    ] = 512,
    shutdown_timeout: Annotated[
        float,
        Option(
            min=0, max=86400, help="After SIGTERM, give running requests this many seconds to end."
        ),
    ] = 20,
    expert_metrics: Annotated[
        bool,
        Option(
            "--expert-metrics",
            help="Publish each expert's token count in /metrics. Any client can infer other "
            "clients' text from those counts.",
        ),
    ] = False,
    speculate: SpeculateFlag = True,
) -> None:
    """Serve a model over an OpenAI-compatible API, with a chat page."""
    from moekit.server.auth import API_KEY_ENV_VAR, AccessPolicy
    from moekit.server.launcher import bind_socket, run_server

    # Typer's `envvar` treats an empty variable as unset, which would leave the server open.
    if not api_key and API_KEY_ENV_VAR in os.environ:
        api_key = os.environ[API_KEY_ENV_VAR].split() or [""]
    # As a container's first process, the server would otherwise ignore SIGTERM while it loads.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    model_options.continue_on_driver()
    with bind_socket(host, port) as socket:
        address = socket.getsockname()[0]
        access = AccessPolicy.from_options(address, api_key or [], no_api_key, allow_origin or [])
        from moekit.server.app import create_app

        loader = model_options.build_loader()
        defaults = loader.default_sampling_params
        loader.default_sampling_params = defaults.with_overrides(speculate=speculate)
        model_name = model_options.adapter or model_options.model
        app = create_app(loader.load(), model_name, access, max_queue, expert_metrics)
        run_server(app, socket, access, shutdown_timeout)
