"""Enough of a W&B server, on loopback, for the real client; and a reader of its offline files."""

import gzip
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from runner.loggers import wandb_model, wandb_upload
from support import python

_RECEIVING = threading.Lock()


class Refusal(Exception):
    """An HTTP status and its message."""


class WandbServer(ThreadingHTTPServer):
    key = "0123456789abcdef0123456789abcdef01234567"
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.projects = set()
        self.views, self.saves = [], []  # as they stand, and each spec that was ever saved
        self.refuses_views = False
        self.pauses = {}  # the seconds that an answer takes, by a word of its address
        self.dead = False
        self.requests_while_dead = []
        self.hangs_on = None  # a word of the requests that get no answer
        self.dies_on = None  # a word of the request from which on it is dead
        self.refuses_history = False
        self.rate_limits = 0  # the starts of a run that are still to be turned away
        self.deleted = set()
        self.artifacts, self.uploads = [], {}
        self.agent_commands = []
        self.received = b""  # the address and the body of every request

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

    def delete(self, run_id):
        self.deleted.add(run_id)
        del self.runs[run_id]

    def refuse_entity(self, entity):
        if entity not in (None, "team", "lab"):
            raise Refusal(404, f"entity {entity} not found")

    def refuse_start(self, name, variables):
        if self.rate_limits:
            self.rate_limits -= 1
            raise Refusal(429, "rate limit exceeded")
        self.refuse_entity(variables.get("entity"))
        if name in self.deleted:
            raise Refusal(409, f"run {name} was previously created and deleted; try a new run name")
        for field, most in [("groupName", 128), ("displayName", 128), ("jobType", 64), ("project", 128)]:
            if len(variables.get(field) or "") > most:
                raise Refusal(400, f"invalid parameters: {most} limit exceeded for {field}")
        if re.search(r"[/\\#?%:]", variables.get("project") or "") or any(
            len(t) > 64 for t in variables.get("tags") or ()
        ):
            raise Refusal(400, "invalid project or tag")

    def save_view(self, variables):
        place = variables["entityName"], variables["projectName"]
        if self.refuses_views:
            raise Refusal(403, "permission denied")
        if place not in self.projects:
            raise Refusal(404, "project not found")
        if variables["type"] != "project-view" or not re.fullmatch(r"nw-\w+-v", variables["name"]):
            raise Refusal(400, "no saved view has such a type or name")
        if len(variables["displayName"]) > 128 or "runSets" not in json.loads(variables["spec"])["section"]:
            raise Refusal(400, "invalid view")
        view = next(iter(self.find_views(*place, variables["name"])), None)
        if (view and view["id"]) != variables.get("id"):
            raise Refusal(409, "an update needs the view's id, and a new view a name of its own")
        if not view:
            self.views.append(view := {"id": f"view{len(self.saves)}"})
        view |= variables | {"updatedAt": "2000-01-01T00:00:00"}
        self.saves.append(variables["spec"])
        return {"upsertView": {"view": view, "inserted": "id" not in variables}}

    def find_views(self, *address):
        return [view for view in self.views if (view["entityName"], view["projectName"], view["name"]) == address]

    def answer_about_views(self, query, variables):
        if "upsertView" in query:
            return self.save_view(variables)
        if "upsertModel" in query:
            self.refuse_entity(variables["input"]["entityName"])
            self.projects.add((variables["input"]["entityName"], variables["input"]["name"]))
            return {"result": {}}
        place = variables["entityName"], variables["name"]
        views = self.find_views(*place, variables["viewName"]) if variables["viewType"] == "project-view" else []
        return {"project": {"allViews": {"edges": [{"node": v} for v in views]}} if place in self.projects else None}

    def answer_about_artifacts(self, query, variables):
        place = {"uploadUrl": f"{self.url}/upload/manifest", "uploadHeaders": []}
        manifest = {"artifactManifest": {"id": "m", "file": {"id": "f"} | place}}
        if "createArtifact(" in query:
            self.artifacts.append(variables["input"])
            return {
                "createArtifact": {
                    "artifact": {"id": f"a{len(self.artifacts)}", "state": "PENDING", "artifactSequence": {}}
                }
            }
        if "createArtifactFiles" in query:
            files = variables["input"]["artifactFiles"]
            edges = [
                {"node": place | {"uploadUrl": f"{self.url}/upload/{file['name']}", "artifact": {"id": "a"}}}
                for file in files
            ]
            return {"createArtifactFiles": {"files": {"edges": edges}}}
        if "commitArtifact" in query:
            self.artifacts[int(variables["artifactID"][1:]) - 1]["committed"] = True
            return {"commitArtifact": {"artifact": {"id": "a", "digest": "d"}}}
        return {"createArtifactManifest": manifest, "updateArtifactManifest": manifest}

    def answer(self, query, variables):
        head, _, body = query.partition("{")
        if set(re.findall(r"\$\w+", head)) != set(re.findall(r"\$\w+", body)):
            raise Refusal(400, "a variable is not declared, or not used")
        if re.search("upsertView|upsertModel|allViews", query):
            return self.answer_about_views(query, variables)
        if re.match(r"\s*mutation \w*Artifact", query):
            return self.answer_about_artifacts(query, variables)
        if "query ArtifactType" in query:
            return {"project": {"artifact": None}}
        if "ArtifactByID" in query:
            owner = {"id": "p", "internalId": "p", "name": "vision-runner", "entity": {"name": "team"}}
            artifact = dict.fromkeys(["description", "metadata", "historyStep", "commitHash", "updatedAt"])
            artifact |= dict.fromkeys(["versionIndex", "ttlDurationSeconds", "size", "fileCount"], 0)
            artifact |= {"__typename": "Artifact", "id": "a", "state": "COMMITTED", "digest": "d", "createdAt": ""}
            artifact |= {"artifactType": {"name": "model"}, "ttlIsInherited": True, "tags": [], "aliases": []}
            sequence = {"__typename": "ArtifactSequence", "name": "model", "project": owner}
            return {"artifact": artifact | {"artifactSequence": sequence}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "agentHeartbeat" in query:
            idle = not json.loads(variables["runState"]) and self.agent_commands
            return {"agentHeartbeat": {"commands": json.dumps([self.agent_commands.pop(0)] if idle else [])}}
        if "sweep(" in query:
            return {"project": {"sweep": {"id": "s", "name": "s", "config": "", "runs": {"edges": []}}}}
        project = {
            "id": "p",
            "name": variables.get("project") or "vision-runner",
            "entity": {"id": "e", "name": variables.get("entity") or "team"},
        }
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"].removeprefix("stored-")
            if variables.get("id") not in (None, f"stored-{name}"):
                raise Refusal(404, "a run's name is not its id")
            self.refuse_start(name, variables)
            run = self.runs.setdefault(name, {"history": [], "summary": {}})
            run |= {key: value for key, value in variables.items() if value is not None}
            if summary := variables.get("summaryMetrics"):
                run["summary"] = json.loads(summary)
            if variables.get("name"):
                self.projects.add((project["entity"]["name"], project["name"]))
            bucket = {
                "id": f"stored-{name}",
                "name": name,
                "displayName": run.get("displayName"),
                "config": run.get("config"),
                "project": project,
            }
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run["history"])}, "inserted": True}}
        if "RunResumeStatus" in query:
            run = self.runs.get(variables["name"])
            if run and "historyTail" in query:  # The client resumes it, so it runs until it says otherwise.
                run.pop("exit_code", None)
            place = variables.get("entity") or "team", variables["project"]
            run = run if run and place == (run.get("entity") or "team", run["project"]) else None
            bucket = run and {
                "id": f"stored-{variables['name']}",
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
        if "viewer" in query:
            teams = {"edges": []}
            return {"viewer": {"id": "u", "entity": "team", "username": "user", "flags": "{}", "teams": teams}}
        return {"project": project | {"internalId": "p"}} if "project" in query and "run(" not in query else {}

    def stream(self, run_id, body):
        run = self.runs[run_id]
        files = body.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            if self.refuses_history:
                raise Refusal(403, "permission denied")
            run["history"][history["offset"] :] = map(json.loads, history["content"])
        if summary := files.get("wandb-summary.json"):
            run["summary"] = json.loads(summary["content"][-1])
        if body.get("preempting"):
            run["preempting"] = True
        if body.get("complete"):
            run["exit_code"] = body.get("exitcode")

    def config(self, run_id):
        return {key: entry["value"] for key, entry in json.loads(self.runs[run_id]["config"]).items()}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with _RECEIVING:
            self.server.received += self.path.encode() + (gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw)
        if self.server.dies_on and self.server.dies_on.encode() in raw:
            self.server.dead = True
        if self.server.dead:
            self.server.requests_while_dead.append(raw)
            self.close_connection = True
            return
        if self.server.hangs_on and self.server.hangs_on.encode() in raw + self.path.encode():
            time.sleep(100)
        time.sleep(sum(seconds for word, seconds in self.server.pauses.items() if word in self.path))
        status, reply, path = 200, {}, urlsplit(self.path).path  # a proxy is sent the whole address
        try:
            if self.command == "PUT":
                self.server.uploads[path] = raw
            else:
                body = json.loads(gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw)
                if match := re.fullmatch(r"/files/.+/([^/]+)/file_stream", path):
                    self.server.stream(match.group(1), body)
                elif path == "/graphql":
                    reply = {"data": self.server.answer(body["query"], body.get("variables") or {})}
        except Refusal as refusal:
            status, reply = refusal.args[0], {"errors": [{"message": refusal.args[1]}]}
        content = json.dumps(reply).encode()
        self.send_response(status)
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
    records = list(map(json.loads, python("-m", "wandb", "leet", "inspect", "--json", folder).out.splitlines()))

    def of(kind):
        return [record[kind] for record in records if record["type"] == kind]

    run = of("run")[0]
    summary = {key: value for record in of("summary") for key, value in record.get("update", {}).items()}
    history = [record["item"] for record in of("history")]
    return run | {"config": run["config"]["update"], "history": history, "summary": summary, "exit": of("exit")[0]}


def give_up_soon():
    """For `Process(before=...)`: leaves a run four seconds for its end, where a test waits for it to give up."""
    finish = wandb_upload.Upload.finish

    def hurried(upload, *arguments):
        upload._patience.left = 4
        return finish(upload, *arguments)

    wandb_upload.Upload.finish = hurried
    wandb_model._SECONDS_STALLED = wandb_upload._SECONDS_TO_ABANDON = 2


def count_once():
    """For `Process(before=...)`: does not wait for the server to count rows that it has refused."""
    wandb_upload._PAUSES_TO_COUNT = (0,)
