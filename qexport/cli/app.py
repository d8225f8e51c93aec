"""The command line. Each command imports its own module when it runs, so `--help` is instant."""

import atexit
import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from qexport import __version__, errors, host
from qexport.cli.streams import guard_streams
from qexport.errors import InputError

app = typer.Typer(
    help="Take a Hugging Face LLM to Qualcomm's NPU.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
cache_app = typer.Typer(help="List or prune the cache.", no_args_is_help=True)
app.add_typer(cache_app, name="cache")

ConfigFile = Annotated[Path, typer.Argument(help="A YAML config.", metavar="CONFIG")]
ConfigOrBundle = Annotated[
    Path, typer.Argument(help="A YAML config, or a bundle's folder.", metavar="CONFIG")
]
Images = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="A picture for the first question. It may be repeated."),
]
AdapterName = Annotated[str | None, typer.Option(metavar="NAME", help="One of model.adapters.")]
MaxTokens = Annotated[int, typer.Option(min=1, max=1 << 20, help="The longest answer.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY.PATH=VALUE", help="Override a key of the config; repeatable."
    ),
]
CacheDir = Annotated[
    Path | None, typer.Option(envvar="QEXPORT_CACHE_DIR", help="Where stage results are kept.")
]
Jobs = Annotated[
    int | None, typer.Option(help="Child processes at once. Default: one for each CPU.")
]
MaxMemory = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Such as 6GB. Default: the machine's or the container's."),
]
Device = Annotated[
    str, typer.Option(metavar="auto|cpu|cuda", help="For calibration, rounding and evaluation.")
]
Original = Annotated[bool, typer.Option("--float", help="Use the original model.")]
Compiled = Annotated[
    bool, typer.Option("--compiled", help="Use Genie on the emulator, which is slow.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"qexport {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    configs: Annotated[list[Path], typer.Argument(help="YAML configs.", metavar="CONFIG...")],
    overrides: Overrides = None,
    until: Annotated[str, typer.Option(metavar="STAGE", help="Stop after this stage.")] = "package",
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Reuse and keep nothing.")] = False,
    cache_dir: CacheDir = None,
    jobs: Jobs = None,
    max_memory: MaxMemory = None,
    device: Device = "auto",
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Send the work to a Dask cluster.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Quantize, evaluate, compile, verify and package a model."""
    from qexport.cli.options import make_options
    from qexport.cli.run import run

    options = make_options(cache_dir, max_memory, jobs, device, until, not no_cache, scheduler)
    raise typer.Exit(run(configs, overrides or [], options, as_json))


@app.command()
def generate(
    config: ConfigOrBundle,
    prompt: Annotated[
        str, typer.Argument(help="The user's message; the chat template is applied.")
    ],
    image: Images = None,
    max_tokens: MaxTokens = 64,
    adapter: AdapterName = None,
    overrides: Overrides = None,
    cache_dir: CacheDir = None,
    jobs: Jobs = None,
    max_memory: MaxMemory = None,
    device: Device = "auto",
) -> None:
    """Answer a prompt with the compiled model, through Genie on the emulator."""
    from qexport.cli.chat import ChatCommand, generate
    from qexport.cli.options import make_options

    options = make_options(cache_dir, max_memory, jobs, device)
    talk = ChatCommand(
        config, overrides or [], options, "compiled", max_tokens, adapter, images=image or []
    )
    generate(talk, prompt)


@app.command()
def chat(
    config: ConfigOrBundle,
    image: Images = None,
    max_tokens: MaxTokens = 256,
    adapter: AdapterName = None,
    system: Annotated[str | None, typer.Option(help="Replaces chat.system_prompt.")] = None,
    original: Original = False,
    compiled: Compiled = False,
    overrides: Overrides = None,
    cache_dir: CacheDir = None,
    jobs: Jobs = None,
    max_memory: MaxMemory = None,
    device: Device = "auto",
) -> None:
    """Talk to the simulated quantized model, a turn for each line or paste."""
    from qexport.cli.chat import ChatCommand, chat
    from qexport.cli.options import make_options

    options, form = make_options(cache_dir, max_memory, jobs, device), _form(original, compiled)
    chat(
        ChatCommand(
            config, overrides or [], options, form, max_tokens, adapter, system, image or []
        )
    )


def _form(original: bool, compiled: bool) -> Literal["float", "simulated", "compiled"]:
    if original and compiled:
        raise InputError("--float and --compiled name two different models. Give one of them.")
    return "float" if original else "compiled" if compiled else "simulated"


@app.command()
def embed(
    config: ConfigOrBundle,
    texts: Annotated[
        list[str] | None, typer.Argument(help="Default: each line of input.", metavar="TEXT...")
    ] = None,
    kind: Annotated[
        Literal["text", "query", "passage"], typer.Option(help="Chooses the model's prefix.")
    ] = "text",
    original: Original = False,
    compiled: Compiled = False,
    overrides: Overrides = None,
    cache_dir: CacheDir = None,
    jobs: Jobs = None,
    max_memory: MaxMemory = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Print each text's vector from the simulated quantized embedding model."""
    from qexport.cli.embed import embed
    from qexport.cli.options import make_options

    options, form = make_options(cache_dir, max_memory, jobs, device), _form(original, compiled)
    embed(config, texts or [], kind, overrides or [], options, form, as_json)


@app.command()
def serve(
    config: ConfigOrBundle,
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    adapter: AdapterName = None,
    original: Original = False,
    compiled: Compiled = False,
    overrides: Overrides = None,
    cache_dir: CacheDir = None,
    jobs: Jobs = None,
    max_memory: MaxMemory = None,
    device: Device = "auto",
) -> None:
    """Serve the simulated quantized model with OpenAI's API."""
    from qexport.cli.options import make_options
    from qexport.cli.serve import serve

    options, form = make_options(cache_dir, max_memory, jobs, device), _form(original, compiled)
    serve(config, overrides or [], options, form, adapter, (host, port))


@app.command()
def tune(
    config: ConfigFile,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The config to write. Default: CONFIG-tuned.yaml."),
    ] = None,
    overrides: Overrides = None,
    cache_dir: CacheDir = None,
    jobs: Jobs = None,
    max_memory: MaxMemory = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Find the recipe with the fewest bytes per token that passes the config's gates."""
    from qexport.cli.options import make_options
    from qexport.cli.tune import tune

    options = make_options(cache_dir, max_memory, jobs, device, until="evaluate")
    tune(config, overrides or [], options, output, as_json)


@app.command()
def explain(
    config: ConfigOrBundle,
    prompt: Annotated[
        str | None, typer.Argument(help="A prompt, to see where the two models' answers diverge.")
    ] = None,
    max_tokens: MaxTokens = 64,
    adapter: AdapterName = None,
    overrides: Overrides = None,
    cache_dir: CacheDir = None,
    jobs: Jobs = None,
    max_memory: MaxMemory = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Rank weights, activations and caches by the KL that each one's rounding causes."""
    from qexport.cli.explain import explain
    from qexport.cli.options import make_options

    options = make_options(cache_dir, max_memory, jobs, device)
    explain(config, prompt, overrides or [], options, adapter, max_tokens, as_json)


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(help="Bundles or reports.", metavar="A B...")],
    check: Annotated[
        bool, typer.Option("--check", help="Exit 3 if the last is worse than the first.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Put runs side by side: settings, size, speed, scores and changed answers."""
    from qexport.cli.compare import compare

    compare(runs, check, as_json)


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    cache_dir: CacheDir = None,
    jobs: Jobs = None,
    max_memory: MaxMemory = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Show what would be built and what it needs, without reading weights."""
    from qexport.cli.options import make_options
    from qexport.cli.plan import plan

    plan(config, overrides or [], make_options(cache_dir, max_memory, jobs, device), as_json)


@app.command()
def data(
    config: ConfigFile,
    overrides: Overrides = None,
    cache_dir: CacheDir = None,
    jobs: Jobs = None,
    max_memory: MaxMemory = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Show the calibration text, evaluation text and prompts as the model will get them."""
    from qexport.cli.data import data
    from qexport.cli.options import make_options

    data(config, overrides or [], make_options(cache_dir, max_memory, jobs, device), as_json)


@app.command()
def profile(
    config: ConfigOrBundle,
    simulated: Annotated[
        bool, typer.Option("--simulate", help="Use Qualcomm's cycle simulator; needs no account.")
    ] = False,
    overrides: Overrides = None,
    cache_dir: CacheDir = None,
    jobs: Jobs = None,
    max_memory: MaxMemory = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Time the model on a real device, through Qualcomm AI Hub, or on a simulator."""
    from qexport.cli.options import make_options
    from qexport.cli.profile import profile, simulate

    options = make_options(cache_dir, max_memory, jobs, device)
    (simulate if simulated else profile)(config, overrides or [], options, as_json)


@app.command()
def init(
    model: Annotated[str, typer.Argument(help="A Hub id or a folder.")],
    adapter: Annotated[str | None, typer.Option(help="A PEFT LoRA, to be merged in.")] = None,
    soc: Annotated[
        list[str] | None, typer.Option(help="See `qexport socs`; repeatable. Default: SM8750.")
    ] = None,
    preset: Annotated[
        str | None,
        typer.Option(
            metavar="w8a16|w4a16|w4a16-block", help="Default: w8a16, or a 4-bit checkpoint's own."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file. Default: the model's name.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a commented config for a model."""
    from qexport.cli.init import init

    init(model, adapter, soc or ["SM8750"], preset, output, force)


@app.command()
def inspect(
    bundle: Annotated[Path, typer.Argument(help="Its folder, or one of several chips' bundles.")],
    as_json: Json = False,
) -> None:
    """Show a bundle and check its checksums."""
    from qexport.cli.inspect import inspect

    inspect(bundle, as_json)


@app.command()
def deploy(
    bundle: Annotated[Path, typer.Argument(help="Its folder, or one of several chips' bundles.")],
    sdk: Annotated[Path, typer.Option(metavar="DIR", help="The QAIRT SDK's top folder.")],
    serial: Annotated[str | None, typer.Option(help="The phone, if adb lists several.")] = None,
    as_json: Json = False,
) -> None:
    """Push a bundle to an Android phone, test its text there, and time it."""
    from qexport.cli.deploy import deploy

    deploy(bundle, sdk, serial, as_json)


@app.command()
def socs(as_json: Json = False) -> None:
    """List the chips that target.soc can name."""
    from qexport.cli.socs import socs

    socs(as_json)


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from qexport.cli.output import print_json
    from qexport.config.editor import json_schema

    print_json(json_schema())


@cache_app.command("list")
def cache_list(cache_dir: CacheDir = None, as_json: Json = False) -> None:
    """Show what the cache holds."""
    from qexport.cli.cache import show

    show(cache_dir, as_json)


@cache_app.command("prune")
def cache_prune(
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep the most recently used, such as 20GB.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Remove what went unused for, say, 30d.")
    ] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Remove entries by size or age. What a running export uses is kept."""
    from qexport.cli.cache import prune

    prune(cache_dir, max_size, older_than)


class _Stopped(BaseException):
    """A signal. It is no Exception, so nothing on the way up takes it for a failure to report."""


def _stop(number: int, _: object) -> None:
    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, signal.SIG_IGN)  # let the clean-up finish
    raise _Stopped(number)


def main() -> None:
    guard_streams()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # it costs each run a request
    # A rerun is mostly imports, whose objects the collector would walk again and again.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        host.require_posix()
        app(prog_name="qexport")
    except _Stopped as stop:
        cause = "Interrupted" if stop.args[0] == signal.SIGINT else "Stopped by SIGTERM"
        print(f"\n{cause}. Run the same command to resume from the cache.", file=sys.stderr)
        sys.exit(128 + stop.args[0])
    except Exception as cause:
        from qexport.cli.output import print_error

        error = errors.explain(cause)
        print_error(error)
        sys.exit(error.exit_code)
