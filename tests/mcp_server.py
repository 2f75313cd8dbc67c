"""An MCP server with the tools `one` and `two`. It leaves a file to show that it started."""

import json
import sys
from pathlib import Path

Path(f"started-{sys.argv[1]}").touch()
ANSWERS = {
    "initialize": {
        "protocolVersion": "2024-11-05",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "test", "version": "1"},
    },
    "tools/list": {
        "tools": [{"name": n, "inputSchema": {"type": "object"}} for n in ("one", "two")]
    },
    "tools/call": {"content": [{"type": "text", "text": "called"}]},
}
for message in map(json.loads, sys.stdin):
    if "id" in message:
        answer = {
            "jsonrpc": "2.0",
            "id": message["id"],
            "result": ANSWERS.get(message["method"], {}),
        }
        print(json.dumps(answer), flush=True)
