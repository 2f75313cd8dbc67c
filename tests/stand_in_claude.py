"""A `claude` for faults that the real one cannot be made to show, and for load.

The first argument is JSON. Keys: `fault` (see below), `usd` (the cost of an answer), `version`,
`lacks` (control requests to reject) and `flood_mb` (events to print first).
It answers with its prompt, and reports an error if that holds "FAIL".
"""

import json
import os
import signal
import sys
import time

behaviour = json.loads(sys.argv[1])
fault = behaviour.get("fault")
usage = {}


def emit(event):
    print(json.dumps(event), flush=True)


def hang():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)


def total():
    return sum(entry["costUSD"] for entry in usage.values())


def control(message):
    subtype = message["request"]["subtype"]
    answers = {
        "initialize": {"account": {"apiKeySource": "ANTHROPIC_API_KEY", "tokenSource": "none"}},
        "get_binary_version": {"version": behaviour.get("version", "2.1.358")},
        "list_permission_rules": {"state": {"managedOnly": True, "rules": []}},
        "get_usage": {"session": {"total_cost_usd": total(), "model_usage": usage}},
    }
    kind = "error" if subtype in behaviour.get("lacks", ()) else "success"
    reply = {"subtype": kind, "request_id": message["request_id"], "response": answers.get(subtype)}
    emit({"type": "control_response", "response": reply})


def answer(prompt):
    if fault == "crash":
        sys.stderr.write("panic: out of cheese\n")
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "silent exit":
        sys.exit(0)
    while fault == "endless line":
        sys.stdout.write("x" * 65536)
    for _ in range(behaviour.get("flood_mb", 0) * 16):
        emit({"type": "system", "subtype": "status", "padding": "x" * 65500})
    usage["stand-in"] = {"costUSD": behaviour.get("usd", 0.01), "outputTokens": 500}
    result = {"type": "result", "subtype": "success", "is_error": "FAIL" in prompt}
    result |= {"result": prompt, "total_cost_usd": total(), "modelUsage": usage}
    emit(result | ({"total_cost_usd": float("nan")} if fault == "unreadable result" else {}))
    if fault == "linger":
        hang()


signal.signal(signal.SIGINT, signal.SIG_DFL)
if fault == "hang at start":
    hang()
if fault == "garbage":
    sys.stdout.buffer.write(b"\xff\xfe not json\n[1]\n{\n")
    sys.exit(0)
while fault == "endless garbage":
    print("y")
for line in sys.stdin:
    message = json.loads(line)
    if message["type"] == "control_request":
        control(message)
    else:
        prompt = message["message"]["content"]
        if fault == "answer after two readings":
            control(json.loads(input()))
            control(json.loads(input()))
        answer(prompt)
