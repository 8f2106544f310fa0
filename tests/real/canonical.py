"""The canonical prompt, from the binary."""

import json
import subprocess


def render(plumbline, model, messages):
    command = [plumbline, "render", "--model", model, "-"]
    request = json.dumps({"messages": messages})
    done = subprocess.run(command, input=request, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)
