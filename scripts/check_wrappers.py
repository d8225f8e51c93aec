"""Builds the Kotlin and C# wrappers, and has each hold a conversation with Genie on this host.

    micromamba create -y -n wrappers -c conda-forge kotlin dotnet-sdk openjdk
    micromamba run -n wrappers .venv/bin/python -m scripts.check_wrappers

A tiny random model answers under a grammar of characters outside ASCII, whose bytes are separate
tokens. Each wrapper must print what Genie gives for prompts that transformers wrote, and embed a
text as sentence-transformers does.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import qexport
from qexport.qairt import library_path
from tests import tiny
from tests.helpers import in_genie, reference_tokenizer
from tests.tiny_embedder import reference_vectors, save_embedder, worst_error

QUESTIONS = ["Où est le café ☕?", "日本語で 🙂"]
CONFIG = r"""
model: {id: model}
chat: {grammar: {regex: '[à-ÿぁ-ん]{5}'}}
calibration: {tokens: 1024, sequence_length: 64}
evaluation: {tokens: 0}
target:
  soc: [SM8750, X Elite]
  context_length: 192
  prefill_length: 16
  embedding: table
  weight_sharing: false
  verify: false
  genie: {engine: {backend: {QnnHtp: {poll: false}}}}
output: 'the "bündel"'
"""
EMBEDDER = """
model: {id: embedder/model}
evaluation: {tokens: 0}
target: {soc: [SM8750, X Elite]}
"""
# Both programs write a line for each step, which `expected_lines` lists.
KOTLIN = """
import java.io.File
import qexport.*

fun main(arguments: Array<String>) {
    val (first, second) = File("questions.txt").readLines()
    val lines = mutableListOf<String>()
    GenieChat(File(arguments[0])).use { chat ->
        fun ask(text: String) = lines.add(buildString { check(chat.ask(text) { append(it) }) })
        ask(first)
        try { ask(second.repeat(99)) } catch (_: PromptTooLongException) { lines.add("too long") }
        ask(second)
        chat.reset()
        if (!chat.ask(first) { lines.add(it); chat.cancel() }) lines.add("cancelled")
        chat.reset()
        ask(second)
    }
    val vector = GenieEmbedder(File(arguments[1])).use { it.embed(second, TextKind.QUERY) }
    File("vector.json").writeText(vector.contentToString())
    File("lines.txt").writeText(lines.joinToString("\\n"))
}
"""
CSHARP = """
var questions = File.ReadAllLines("questions.txt");
var lines = new List<string>();
using var chat = new Qexport.GenieChat(args[0]);
void Ask(string text)
{
    string answer = "";
    lines.Add(chat.Ask(text, piece => answer += piece) ? answer : "cut short");
}
Ask(questions[0]);
try { Ask(string.Concat(Enumerable.Repeat(questions[1], 99))); }
catch (Qexport.PromptTooLongException) { lines.Add("too long"); }
Ask(questions[1]);
chat.Reset();
var source = new CancellationTokenSource();
if (!chat.Ask(questions[0], piece => { lines.Add(piece); source.Cancel(); }, source.Token))
    lines.Add("cancelled");
chat.Reset();
Ask(questions[1]);
using var embedder = new Qexport.GenieEmbedder(args[1]);
var vector = embedder.Embed(questions[1], Qexport.TextKind.Query);
File.WriteAllText("vector.json", System.Text.Json.JsonSerializer.Serialize(vector));
File.WriteAllText("lines.txt", string.Join("\\n", lines));
"""
PROJECT = """<Project Sdk="Microsoft.NET.Sdk"><PropertyGroup>
<OutputType>Exe</OutputType><TargetFramework>net{}.0</TargetFramework>
<ImplicitUsings>enable</ImplicitUsings><TreatWarningsAsErrors>true</TreatWarningsAsErrors>
<UseAppHost>false</UseAppHost><NuGetAudit>false</NuGetAudit>
</PropertyGroup></Project>"""


def run(*command):
    libraries = os.pathsep.join([str(library_path("Genie").parent), "."])
    settings = {"LD_LIBRARY_PATH": libraries, "LC_ALL": "C.UTF-8", "DOTNET_NOLOGO": "1"}
    settings |= {"DOTNET_CLI_TELEMETRY_OPTOUT": "1", "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1"}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def run_kotlin(bundle, embedder):
    include = Path(os.environ["JAVA_HOME"], "include")
    paths = f"-I{include}", f"-I{include / 'linux'}", f"-L{library_path('Genie').parent}"
    flags = "-shared", "-fPIC", "-Wall", "-Werror", "-o", "libgenie_jni.so"
    run("cc", *flags, bundle / "app" / "genie_jni.c", *paths, "-lGenie")
    Path("Main.kt").write_text(KOTLIN)
    Path("GenieChat.kt").write_bytes((bundle / "app" / "GenieChat.kt").read_bytes())
    run("kotlinc", "-Werror", "Main.kt", "GenieChat.kt", "-include-runtime", "-d", "main.jar")
    run("java", "-Xcheck:jni", "-jar", "main.jar", bundle, embedder)


def run_csharp(bundle, embedder):
    (project := Path("csharp")).mkdir()
    (project / "main.csproj").write_text(PROJECT.format(run("dotnet", "--version").split(".")[0]))
    (project / "Main.cs").write_text(CSHARP)
    (project / "GenieChat.cs").write_bytes((bundle / "app" / "GenieChat.cs").read_bytes())
    run("dotnet", "build", project, "-o", "built", "--source", project, "--disable-build-servers")
    run("dotnet", "built/main.dll", bundle, embedder)


def expected_lines(bundle):
    def first_turn(question):
        chat = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    tokenizer = reference_tokenizer(Path("model"))
    turns = [
        {"prompt": first_turn(QUESTIONS[0])},
        {"prompt": first_turn(QUESTIONS[1]).replace(tokenizer.bos_token, tokenizer.eos_token)},
        {"prompt": first_turn(QUESTIONS[1]), "reset": True},
    ]
    answers = in_genie(bundle, turns=turns)["answers"]
    first, later, alone = (answer.removesuffix(tokenizer.eos_token) for answer in answers)
    assert later != alone, "The check could not tell whether a wrapper keeps the conversation."
    return [first, "too long", later, first[0], "cancelled", alone]


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        tiny.save(tiny.make_model(), Path("model"))
        Path("tiny.yaml").write_text(CONFIG)
        Path("questions.txt").write_text("\n".join(QUESTIONS))
        qexport.run(config := qexport.load_config("tiny.yaml"))
        embedder = save_embedder("bert", Path("embedder").absolute())
        Path("embedder.yaml").write_text(EMBEDDER)
        qexport.run(embedding := qexport.load_config("embedder.yaml"))
        vector = reference_vectors(embedder, QUESTIONS[1:], "query")
        for name, chip, check in (("Kotlin", "SM8750", run_kotlin), ("C#", "SC8380XP", run_csharp)):
            check(bundle := (config.output / chip).absolute(), (embedding.output / chip).absolute())
            if worst_error([json.loads(Path("vector.json").read_text())], vector) > 0.05:
                sys.exit(f"{name}'s vector is not sentence-transformers'.")
            lines, expected = Path("lines.txt").read_text().split("\n"), expected_lines(bundle)
            print(name, json.dumps(lines, ensure_ascii=False))
            if lines != expected:
                sys.exit(f"{name} should have given {expected}.")
    print("Both wrappers are right.")


if __name__ == "__main__":
    main()
