"""Enough of a W&B server, on loopback, for the real client; and a reader of its offline files."""

import gzip
import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class WandbServer(ThreadingHTTPServer):
    key = "0123456789abcdef0123456789abcdef01234567"
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.views = []
        self.dead = False
        self.requests_while_dead = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Killed clients hang up in mid-request."""

    def steps(self, run_id, metric="train/loss"):
        return [row["step"] for row in self.runs[run_id]["history"] if metric in row]

    def answer(self, query, variables):
        project = {
            "id": "p",
            "name": variables.get("project") or "vision-runner",
            "entity": {"id": "e", "name": "team"},
        }
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, {"history": [], "summary": {}})
            run |= {key: value for key, value in variables.items() if value is not None}
            bucket = {
                "id": name,
                "name": name,
                "displayName": run.get("displayName"),
                "config": run.get("config"),
                "project": project,
            }
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run["history"])}, "inserted": True}}
        if "RunResumeStatus" in query:
            run = self.runs.get(variables["name"])
            bucket = run and {
                "id": variables["name"],
                "name": variables["name"],
                "summaryMetrics": json.dumps(run["summary"]),
                "historyLineCount": len(run["history"]),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(row) for row in run["history"][-1:]]),
                "eventsTail": "[]",
                "config": run.get("config", "{}"),
                "wandbConfig": '{"t": 1}',
            }
            return {"model": project | {"bucket": bucket}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if "upsertView" in query:
            self.views.append(variables)
            return {"upsertView": {"view": {"id": "v", "name": variables["name"]}, "inserted": True}}
        if "viewer" in query:
            teams = {"edges": []}
            return {"viewer": {"id": "u", "entity": "team", "username": "user", "flags": "{}", "teams": teams}}
        return {"project": project | {"internalId": "p"}} if "project" in query and "run(" not in query else {}

    def stream(self, run_id, body):
        run = self.runs[run_id]
        files = body.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run["history"][history["offset"] :] = map(json.loads, history["content"])
        if summary := files.get("wandb-summary.json"):
            run["summary"] = json.loads(summary["content"][-1])
        if body.get("complete"):
            run["exit_code"] = body.get("exitcode")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.dead:
            self.server.requests_while_dead.append(raw)
            self.close_connection = True
            return
        reply = {}
        if self.command == "POST":
            body = json.loads(gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw)
            if match := re.fullmatch(r"/files/.+/([^/]+)/file_stream", self.path):
                self.server.stream(match.group(1), body)
            elif self.path == "/graphql":
                reply = {"data": self.server.answer(body["query"], body.get("variables") or {})}
        content = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass


def offline_run(run_dir):
    """The run that the W&B client wrote offline, read back by the client's own reader."""
    (folder,) = Path(run_dir).glob("wandb/offline-run-*")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", folder]
    records = list(map(json.loads, subprocess.run(command, capture_output=True, check=True).stdout.splitlines()))

    def of(kind):
        return [record[kind] for record in records if record["type"] == kind]

    run = of("run")[0]
    summary = {key: value for record in of("summary") for key, value in record.get("update", {}).items()}
    history = [record["item"] for record in of("history")]
    return run | {"config": run["config"]["update"], "history": history, "summary": summary, "exit": of("exit")[0]}
