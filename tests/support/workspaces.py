"""Reads a saved workspace back with wandb-workspaces, and works out what W&B would draw from the server's runs."""

import json
import re
from unittest.mock import patch

import wandb_workspaces.reports.v2 as panels
from wandb_workspaces.workspaces import Workspace


class Saved:
    def __init__(self, server, url):
        def ask(api, query, variables):
            return server.answer(query, variables)

        # A client reads its server's address once in a process, so the library's questions are handed over directly.
        handed_over = {"execute_graphql": ask, "app_url": lambda: server.url}
        with patch.multiple("wandb_workspaces.workspaces._api", **handed_over), patch("wandb.Api"):
            self.workspace = Workspace.from_url(url)
        (self.view,) = [view for view in server.views if view["name"] == f"nw-{url.partition('nw=')[2]}-v"]
        self.sections = {section.name: section.panels for section in self.workspace.sections}
        self.server = server

    @property
    def verdict(self):
        return self.sections["Verdict"][0].markdown

    @property
    def runs(self):
        """The ids of the runs that pass the filter."""
        filters = json.loads(self.view["spec"])["section"]["runSets"][0]["filters"]
        place = self.view["entityName"], self.view["projectName"]
        here = [one for one, run in self.server.runs.items() if (run.get("entity") or "team", run["project"]) == place]
        return {one for one in here if self._passes(one, filters)}

    def _passes(self, run, term):
        if "filters" in term:
            alternatives = [True]
            for inner in term["filters"]:
                alternatives += [True] if inner.get("connector") == "OR" else []
                alternatives[-1] &= self._passes(run, inner)
            return any(alternatives)
        own = {"name": run, "group": self.server.runs[run].get("groupName")}
        value = {"run": own, "config": self.server.config(run)}[term["key"]["section"]].get(term["key"]["name"])
        return value == term["value"] if term["op"] == "=" else (value in term["value"]) == (term["op"] == "IN")

    def value(self, run, key):
        """Returns a run's value of a key of its config or its summary, or None."""
        if not isinstance(key, panels.Config):
            stored = self.server.runs[run]
            return stored["displayName"] if key.name in ("Name", "displayName") else stored["summary"].get(key.name)
        value = self.server.config(run)
        for name in key.name.split("."):
            value = (value or {}).get(name)
        return value

    def drawn(self, panel):
        """Returns the runs that have all that the panel names."""

        def has_it(run):
            if isinstance(panel, panels.LinePlot):
                pattern = panel.metric_regex or f"^{re.escape(panel.y[0].name)}$"
                rows = [row for row in self.server.runs[run]["history"] if panel.x.name in row]
                return any(re.search(pattern, name) for row in rows for name in row)
            if isinstance(panel, panels.ParallelCoordinatesPlot):
                keys = [column.metric for column in panel.columns]
            else:
                keys = panel.metrics if isinstance(panel, panels.BarPlot) else [panel.x, panel.y]
            return all(self.value(run, key) is not None for key in keys)

        return set(filter(has_it, self.runs))

    def means(self, panel):
        """Returns the runs that share each line or bar of the panel, by its label."""
        groups, key = {}, panels.Metric(panel.groupby) if isinstance(panel.groupby, str) else panel.groupby
        for run in self.drawn(panel):
            groups.setdefault(self.value(run, key), set()).add(run)
        return groups

    def assert_no_panel_is_empty(self):
        for name, own in self.sections.items():
            for panel in own:
                if not isinstance(panel, panels.MarkdownPanel | panels.RunComparer):
                    assert self.drawn(panel), (name, panel)
                    assert not getattr(panel, "groupby", None) or None not in self.means(panel), (name, panel)


def link_in(text):
    (url,) = set(re.findall(r"(?:Dashboard|Saved the workspace): (\S+)", text))
    return url
