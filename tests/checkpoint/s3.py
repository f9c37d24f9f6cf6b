"""A real S3 server on loopback, so that nothing leaves the machine."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


@contextmanager
def s3_server() -> Iterator[tuple[str, dict[str, str]]]:
    """The URL of an empty bucket, and the environment that reaches it. Open no s3:// URL without that environment."""
    from moto.server import ThreadedMotoServer  # here, or every new rank would import them
    from s3fs import S3FileSystem

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    bucket = f"bucket-{os.urandom(4).hex()}"  # moto's servers in one process share their buckets
    try:
        in_environment(environment, lambda: S3FileSystem(skip_instance_cache=True).mkdir(bucket))
        yield f"s3://{bucket}", environment
    finally:
        server.stop()


def in_environment(environment: dict[str, str], function: Callable[..., Any], *args: Any) -> Any:
    """Also for a rank: `on_ranks(2, in_environment, environment, function, ...)`."""
    with mock.patch.dict(os.environ, environment):
        return function(*args)
