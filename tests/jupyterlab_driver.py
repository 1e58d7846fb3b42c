"""Drive a real JupyterLab server on the loopback interface through Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
from playwright.sync_api import Page, sync_playwright

_OPTIONS = [
    *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
    *("--LabApp.news_url=", "--LabApp.extension_manager=readonly"),
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
_PANEL = "jupyterapp.shell.currentWidget"


@dataclass
class JupyterLab:
    page: Page
    server: psutil.Process

    def execute_command(self, name, **args):
        """Execute the JupyterLab command `name` and wait until it finishes."""
        self.page.evaluate("x => jupyterapp.commands.execute(...x).then(() => 0)", [name, args])

    def open(self, path):
        self.execute_command("docmanager:open", path=path)
        idle = f"{_PANEL}?.sessionContext?.session?.kernel?.status == 'idle'"
        self.page.wait_for_function(f"{_PANEL}?.context?.path == {path!r} && {idle}")

    def type_in_cell(self, index, text):
        """Append `text` to the cell at `index` through its editor."""
        self.page.evaluate(f"i => {{ {_PANEL}.content.activeCellIndex = i }}", index)
        self.execute_command("notebook:enter-edit-mode")
        self.page.wait_for_selector(".jp-Cell.jp-mod-active .cm-focused")
        self.page.keyboard.press("Control+End")
        self.page.keyboard.insert_text(text)

    def get_cells(self):
        return self.page.evaluate(f"{_PANEL}.model.toJSON().cells")

    def add_cell(self, source, wait=True):
        """Append a cell containing `source`, run it, and return its output area."""
        last_index = len(self.get_cells()) - 1
        self.type_in_cell(last_index, "")
        self.execute_command("notebook:insert-cell-below")
        self.type_in_cell(last_index + 1, source)
        run_script = "jupyterapp.commands.execute('notebook:run-cell')"
        self.page.evaluate(f"{run_script}.then(() => 0)" if wait else f"void {run_script}")
        return self.page.locator(".jp-Cell.jp-mod-active:visible .jp-OutputArea")


@contextmanager
def launch_jupyterlab(home, height=1200):
    token, jupyter_directory = secrets.token_hex(), home / ".jupyter"
    shutil.rmtree(jupyter_directory, ignore_errors=True)
    directory_variables = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
    env = {
        **os.environ,
        **dict.fromkeys(directory_variables, str(jupyter_directory)),
        "JUPYTER_TOKEN": token,
    }
    command = [sys.executable, "-m", "jupyterlab", *_OPTIONS]
    with (
        subprocess.Popen(command, cwd=home, env=env, stderr=subprocess.DEVNULL) as server,
        sync_playwright() as playwright,
    ):
        try:
            chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = chromium.new_page(viewport={"width": 1400, "height": height})
            page.set_default_timeout(120_000)
            while not list(jupyter_directory.glob("jpserver-*-open.html")):
                assert server.poll() is None, "JupyterLab did not start"
                time.sleep(0.2)
            port = json.loads(next(jupyter_directory.glob("jpserver-*.json")).read_text())["port"]
            page.goto(f"http://127.0.0.1:{port}/lab?token={token}")
            page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
            page.add_style_tag(content=".Toastify { display: none }")
            yield JupyterLab(page, psutil.Process(server.pid))
        finally:
            server.terminate()
