"""Stream an answer from `specjax serve` over gRPC: python grpc_client.py [HOST:PORT]"""

import os
import sys

from specjax_serving import Client

address = sys.argv[1] if len(sys.argv) > 1 else "localhost:50051"
with Client(address, api_key=os.environ.get("SPECJAX_API_KEY")) as client:
    for reply in client.stream("Why is the sky blue?", temperature=0, max_tokens=128):
        print(reply.outputs[0].text, end="", flush=True)
    print(f"\n\nMean accepted length {reply.outputs[0].speculation.mean_accepted_length:.2f}")
