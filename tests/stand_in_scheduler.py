"""`launchctl` and `systemctl --user`, as their manuals and users' reports describe them.

The arguments are a JSON file of state, the program's name, and its command line. Under `fail`, the
state gives for a verb the exit codes of its next calls.
"""

import json
import os
import plistlib
import sys

path, program, *words = sys.argv[1:]
with open(path) as file:
    state = json.load(file)
loaded, ERRORS = state["loaded"], {5: "Input/output error", 125: "Domain does not support action"}


def launchctl(verb, target, plist=None):
    assert target.split("/")[:2] == ["gui", str(os.getuid())]
    label = target.split("/")[-1]
    if verb == "bootstrap":
        with open(plist, "rb") as file:
            label = plistlib.load(file)["Label"]
        if label in loaded or label in state["disabled"] or os.stat(plist).st_mode & 0o022:
            return 5
        loaded[label] = "running"
    elif verb == "print-disabled":
        print("\n".join(f'\t"{each}" => disabled' for each in state["disabled"]))
    elif verb == "disable":
        state["disabled"].append(label)
    elif verb == "enable":
        state["disabled"] = [each for each in state["disabled"] if each != label]
    elif label not in loaded:
        return {"print": 113, "bootout": 3}[verb]
    elif verb == "bootout":
        # It returns at once, and the label lingers.
        loaded[label] = "leaving"
    elif loaded[label] == "leaving":
        del loaded[label]
    elif label in state.get("busy", ()):
        print("\tstate = running\n\tpid = 4242")
    return 0


def systemctl(verb, *rest):
    folder = os.path.expanduser("~/.config/systemd/user")
    if verb == "daemon-reload":
        state["known"] = os.listdir(folder)
    elif verb in ("is-active", "is-enabled"):
        if verb == "is-enabled":
            print("disabled" if rest[-1] in state["disabled"] else "enabled")
        else:
            print("activating" if rest[-1] in state.get("busy", ()) else "inactive")
        return 0 if rest[-1] in loaded else {"is-active": 3, "is-enabled": 1}[verb]
    elif not os.path.exists(os.path.join(folder, rest[-1])):
        return 1
    elif verb == "disable":
        loaded.pop(rest[-1], None)
        state["disabled"].append(rest[-1])
    elif (verb, rest[0]) == ("enable", "--now") and rest[-1] in state["known"]:
        loaded[rest[-1]] = "running"
        state["disabled"] = [each for each in state["disabled"] if each != rest[-1]]
    else:
        return 1
    return 0


if program == "systemctl":
    assert words.pop(0) == "--user"
state["calls"].append(words[0])
planned = state["fail"].get(words[0])
code = (
    planned.pop(0) if planned else {"launchctl": launchctl, "systemctl": systemctl}[program](*words)
)
if code:
    print(ERRORS.get(code, "Failed to connect to bus: No medium found"), file=sys.stderr)
with open(path, "w") as file:
    json.dump(state, file)
sys.exit(code)
