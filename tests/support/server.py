"""Run `qexport serve` with a client."""

import contextlib
import re
import signal

import openai


@contextlib.contextmanager
def serving(project, *arguments):
    process = project.start(
        "serve", project.file, "--port=0", f"--cache-dir={project.cache}", *arguments
    )
    try:
        stderr = ""
        while not (url := re.search(r"http://127\.0\.0\.1:\d+/v1", stderr)):
            stderr += (line := process.stderr.readline())
            assert line, stderr
        yield openai.OpenAI(base_url=url[0], api_key="none", max_retries=0, timeout=120)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=30)[1]
    finally:
        process.kill()
