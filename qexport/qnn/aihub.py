"""Compile, link and profile on Qualcomm AI Hub.

This uses the REST layer of the qai-hub client, not `qai_hub.Client`: that layer returns an id the
moment it exists, keeps HTTP status codes apart and prints nothing. It also retries rate limits,
server errors and lost connections, six times in under a minute.
"""

import configparser
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import onnx
from qai_hub import api_utils
from qai_hub import public_api_pb2 as pb
from qai_hub import public_rest_api as api
from qai_hub.util.session import create_session
from qai_hub.util.zipped_model import zip_model

from qexport.cache.digests import hash_file
from qexport.errors import CompilerError, InputError, QexportError
from qexport.files import write_text
from qexport.lower.graphs import WEIGHTS_FILE

_CONFIGURE = "run `qai-hub configure --api_token TOKEN` with the token on your AI Hub account page"
_RERUN = "Run the command again: uploads and jobs are reused."

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Job = pb.CompileJob | pb.LinkJob | pb.InferenceJob


class _NotFoundError(CompilerError):
    """AI Hub no longer has a model or a job."""


@dataclass
class _Hub:
    """One conversation with the service. Errors point at the job it dealt with last."""

    config: api.ClientConfig
    job_id: str = ""

    def __repr__(self) -> str:  # the config's own repr shows the token
        return f"_Hub({self.config.api_url!r})"


def check_access(device: str) -> None:
    """Fail within seconds unless AI Hub answers, accepts the token and has `device`."""
    hub = _connect()
    _call(hub, _get_once, "users/auth/user", pb.User)
    _pick_device(_call(hub, _get_once, "devices", pb.DeviceList, name=device), device)


def compile_binary(
    graphs: Sequence[Path], device: str, binary: Path, journal: Path, timeout_s: float
) -> None:
    """Compile each QDQ graph, link them into one context binary and download it."""
    deadline = time.monotonic() + timeout_s
    hub = _connect()
    target = _pick_device(_call(hub, api.get_device_list, device, select=True), device)
    weights = hash_file(graphs[0].with_name(WEIGHTS_FILE))

    compiles = []
    for graph in graphs:
        model_id = _upload(hub, journal, graph, weights)
        options = _compile_options(graph)
        request = pb.CompileJob(
            name=graph.stem,
            model=pb.Model(model_id=model_id),
            devices=pb.DeviceList(devices=[target]),
            options=options,
        )
        record = _record(hub, journal, "compile", model_id, device, options)
        compiles.append(_submit(hub, record, api.create_compile_job, request))
    dlcs = [_wait(hub, job_id, deadline).compile_job.target_model.model_id for job_id in compiles]

    models = pb.ModelList(models=[pb.Model(model_id=i) for i in dlcs], total_query_count=len(dlcs))
    link = pb.LinkJob(name=binary.stem, models=models, device=target)
    link_id = _submit(hub, _record(hub, journal, "link", device, *dlcs), api.create_link_job, link)
    _write(_record(hub, journal, "binary", device), link_id)
    linked = _wait(hub, link_id, deadline).link_job.target_model.model_id

    binary.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=binary.parent) as folder:
        os.replace(_call(hub, api.download_model, linked, f"{folder}/linked"), binary)


def is_linked(device: str, journal: Path) -> bool:
    """Whether AI Hub still has the binary that was linked under `journal`."""
    hub = _connect()
    link_id = _read(_record(hub, journal, "binary", device))
    return bool(link_id) and _is_alive(hub, link_id)


def profile_binary(
    graphs: Sequence[str], device: str, journal: Path, timeout_s: float
) -> dict[str, float]:
    """Seconds per inference of each graph of the binary that was linked under `journal`."""
    deadline = time.monotonic() + timeout_s
    hub = _connect()
    link_id = _read(_record(hub, journal, "binary", device))
    if not link_id:
        raise InputError(
            f"AI Hub has linked no binary of this export for {device}. "
            "Export with `backend: aihub` first."
        )
    target = _pick_device(_call(hub, api.get_device_list, device, select=True), device)
    linked = _wait(hub, link_id, deadline).link_job.target_model.model_id

    jobs = {}
    for graph in graphs:
        request = pb.InferenceJob(
            name=graph,
            model=pb.Model(model_id=linked),
            device=target,
            options=f"--qnn_options context_enable_graphs={graph}",
            is_profiling_on=True,
        )
        record = _record(hub, journal, "profile", linked, device, graph)
        jobs[graph] = _submit(hub, record, api.create_inference_job, request)

    seconds = {}
    for graph, job_id in jobs.items():
        _wait(hub, job_id, deadline)
        result = _call(hub, api.get_job_results, job_id).inference_job_result
        if not result.detail.execution_time:
            raise CompilerError(_message(hub, f"AI Hub reported no latency for {graph}."))
        seconds[graph] = result.detail.execution_time / 1e6
    return seconds


def _connect() -> _Hub:
    path = api_utils.get_config_path()
    try:
        config = api_utils.load_default_api_config()
    except FileNotFoundError:
        raise InputError(f"No AI Hub token: {path} does not exist. Fix: {_CONFIGURE}.") from None
    except (api.APIException, configparser.Error, ValueError):
        # The parser's own message quotes the offending line, which may be the token.
        raise InputError(
            f"{path} is malformed: it needs an [api] section with api_token, api_url and "
            f"web_url. Fix: {_CONFIGURE}."
        ) from None
    if not config.api_token or not all("!" <= char <= "~" for char in config.api_token):
        raise InputError(f"api_token in {path} is empty or malformed. Fix: {_CONFIGURE}.")
    if not config.api_url.startswith(("https://", "http://")):
        raise InputError(f"api_url in {path} is not an HTTP(S) URL. Fix: {_CONFIGURE}.")
    config.verbose = False
    return _Hub(config)


def _get_once(config: api.ClientConfig, path: str, message: type[_T], **params: str) -> _T:
    """A GET without the client's retries, which spend most of a minute on a dead service."""
    with create_session(internal_retries=False, response_timeout_seconds=10) as session:
        url, headers = api_utils.api_url(config, path), api_utils.auth_header(config)
        response = session.get(url, headers=headers, params=params)
    answer: _T = api_utils.response_as_protobuf(response, message)
    return answer


def _pick_device(found: pb.DeviceList, name: str) -> pb.Device:
    if not found.devices:
        raise InputError(
            f"AI Hub has no device named {name!r}. Choose a SoC whose device "
            "`qai-hub list-devices` shows, or compile locally."
        )
    device: pb.Device = found.devices[0]
    return device


def _compile_options(graph: Path) -> str:
    # Without --output_names AI Hub renames the outputs; without --quantize_io they turn float.
    outputs = onnx.load(graph, load_external_data=False).graph.output
    return (
        f"--target_runtime qnn_dlc --qnn_options context_enable_graphs={graph.stem} "
        f"--quantize_io --output_names {','.join(output.name for output in outputs)}"
    )


def _upload(hub: _Hub, journal: Path, graph: Path, weights_digest: str) -> str:
    """The id of the model that holds `graph` and its weights; uploads only what AI Hub lacks."""
    record = _record(hub, journal, "model", graph.name, hash_file(graph), weights_digest)
    if model_id := _read(record):
        try:
            return _call(hub, api.get_model, model_id).model_id
        except _NotFoundError:
            pass
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, graph.name)  # AI Hub wants a folder with one .onnx and one .data
        folder.mkdir()
        for name in (graph.name, WEIGHTS_FILE):
            (folder / name).symlink_to(graph.with_name(name).absolute())
        model_id = _call(
            hub,
            api.create_and_upload_model,
            zip_model(scratch, str(folder)),
            pb.MODEL_TYPE_ONNX,
            name=graph.name,
            project_id=hub.config.default_project,
            is_directory=True,
        ).id
        _write(record, model_id)
    return model_id


def _submit(
    hub: _Hub,
    record: Path,
    create: Callable[[api.ClientConfig, _T, str | None], pb.CreateUpdateResponse],
    request: _T,
) -> str:
    """The id of the recorded job, or of a new one if that has failed or expired."""
    if not (job_id := _read(record)) or not _is_alive(hub, job_id):
        job_id = _call(hub, create, request, hub.config.default_project).id
        _write(record, job_id)
    hub.job_id = job_id
    return job_id


def _is_alive(hub: _Hub, job_id: str) -> bool:
    hub.job_id = job_id
    try:
        job = _body(_call(hub, api.get_job, job_id))
        if job.job_state == pb.JOB_STATE_DONE and not isinstance(job, pb.InferenceJob):
            _call(hub, api.get_model, job.target_model.model_id)  # a result can go before its job
    except _NotFoundError:
        return False
    return job.job_state != pb.JOB_STATE_FAILED


def _wait(hub: _Hub, job_id: str, deadline: float) -> pb.Job:
    hub.job_id = job_id
    pause = 0.1
    while True:
        job = _call(hub, api.get_job, job_id)
        body = _body(job)
        if body.job_state == pb.JOB_STATE_DONE:
            return job
        what = f"AI Hub's {str(job.WhichOneof('job')).replace('_', ' ')} for {body.name}"
        if body.job_state == pb.JOB_STATE_FAILED:
            cause = body.failure_reason.rstrip(". \n") or "no reason given"
            fix = "The job's page has the log; a rerun submits it again."
            raise CompilerError(_message(hub, f"{what} failed: {cause}. {fix}"))
        if (left := deadline - time.monotonic()) <= 0:
            raise CompilerError(_message(hub, f"Timed out: {what} is still running. {_RERUN}"))
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, 10)


def _body(job: pb.Job) -> _Job:
    body: _Job = getattr(job, str(job.WhichOneof("job")))
    return body


def _call(
    hub: _Hub,
    function: Callable[Concatenate[api.ClientConfig, _P], _T],
    /,
    *args: _P.args,
    **kwargs: _P.kwargs,
) -> _T:
    try:
        return function(hub.config, *args, **kwargs)
    except Exception as error:  # the client, requests, botocore, protobuf, the disk
        raise _explain(hub, error) from None


def _explain(hub: _Hub, error: Exception) -> QexportError:
    where = f"AI Hub at {hub.config.api_url}"
    status = error.status_code if isinstance(error, api.APIException) else None
    if status == 401:
        text = f"{where} rejected the token in {api_utils.get_config_path()}. Fix: {_CONFIGURE}."
        return InputError(_message(hub, text))
    if status == 404:
        text = f"{where} no longer has a job or model, so export again: {error}"
        return _NotFoundError(_message(hub, text))
    if status == 429 or "too many 429" in str(error):
        text = f"{where} is rate limiting this account. Wait a few minutes. {_RERUN}"
    elif status is not None and 400 <= status < 500:
        text = f"{where} refused a request (HTTP {status}): {error}"
    elif status is not None:
        text = f"{where} failed (HTTP {status}). {_RERUN}"
    elif type(error).__module__.startswith(("requests", "urllib3")):
        # Only the kind of fault: the full text can hold a signed storage URL.
        text = f"{where} is unreachable or failing ({type(error).__name__}). Check the network. "
        text += _RERUN
    else:
        text = f"A request to {where} failed ({type(error).__name__}: {error}). {_RERUN}"
    return CompilerError(_message(hub, text))


def _message(hub: _Hub, text: str) -> str:
    if hub.job_id:
        text += f"\nJob: {hub.config.web_url.rstrip('/')}/jobs/{hub.job_id}/"
    return text.replace(hub.config.api_token, "<token>")


def _record(hub: _Hub, journal: Path, kind: str, *key: str) -> Path:
    """The journal's file for one id. Its name covers the service and all that the id stands for."""
    digest = hashlib.sha256("\0".join((hub.config.api_url, *key)).encode()).hexdigest()
    return journal / f"{kind}-{digest[:24]}.id"


def _read(record: Path) -> str:
    return record.read_text().strip() if record.exists() else ""


def _write(record: Path, value: str) -> None:
    record.parent.mkdir(parents=True, exist_ok=True)
    write_text(record, f"{value}\n")
