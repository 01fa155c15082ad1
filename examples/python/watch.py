"""Follows a route's directions, with nothing but Tandem's .proto files.

pip install -r requirements.txt
python watch.py proxy.toml orders dc1
"""

import sys
import tomllib
from pathlib import Path

import grpc

PROTO_DIR: Path = Path(__file__).resolve().parents[2] / "proto"


def watch(context_file: Path, route: str, site: str) -> None:
    # Compiled as the program starts. A real one would run protoc when it is built.
    sys.path.append(str(PROTO_DIR))
    messages, services = grpc.protos_and_services("tandem/v1/routing.proto")

    context = tomllib.loads(context_file.read_text(encoding="utf-8-sig"))
    ca: bytes = (context_file.parent / context["ca"]).read_bytes()
    token = [("authorization", f"Bearer {context['token']}")]
    version: tuple[int, int] = (0, 0)

    for endpoint in context["endpoints"]:
        with grpc.secure_channel(endpoint, grpc.ssl_channel_credentials(ca)) as channel:
            request = messages.WatchRequest(route=route, site=site)
            try:
                for response in services.RoutingStub(channel).Watch(request, metadata=token):
                    for directions in response.directions:
                        # The next node may lag behind the last. Never go back.
                        if (directions.epoch, directions.revision) >= version:
                            version = (directions.epoch, directions.revision)
                            clusters = [target.cluster for target in directions.publish]
                            print(f"publish to {clusters}: {directions.reason}", flush=True)
            except grpc.RpcError as error:
                print(f"{endpoint}: {error.details()}", file=sys.stderr)
    sys.exit("no node is left to ask")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    watch(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
