"""`qexport deploy`, with a stand-in adb that runs the real Genie on the pushed files."""

import json
import shutil
from dataclasses import replace

import pytest

from qexport.cli.deploy import deploy
from qexport.commands.deploy.acceptance import Expected, judge
from qexport.commands.deploy.adb import Phone
from qexport.commands.deploy.requirements import Device, device_warnings, refuse_device
from qexport.errors import CompilerError, InputError, QualityError
from tests.helpers import reference_tokenizer
from tests.support import phone

pytestmark = pytest.mark.shares_exports

QUICK = ["evaluation.tokens=0", "target.verify=false", "target.weight_sharing=false"]
DIGITS = ["chat.grammar={regex: '[0-9]{3}'}", "chat.sampler={temperature: 50}"]


@pytest.fixture
def sdk(project, monkeypatch):
    project.run(*QUICK, *DIGITS, "target.soc=[SM8650, SM8750]", "target.context_length=96")
    return phone.install(project.folder, monkeypatch)


def test_the_phones_bundle_is_pushed_once_and_judged_by_its_text(project, sdk, checkpoint, capsys):
    bundle = project.output / "SM8750"
    first = project.cli("deploy", project.output, "--sdk", sdk, "--serial=phone", "--json")
    found = json.loads(first.stdout)
    assert (first.returncode, found["bundle"], found["warnings"]) == (0, str(bundle), [])
    test, prompt = found["test"], (bundle / "sample_prompt.txt").read_text()
    assert (test["verdict"], test["answer"]) == (
        "right",
        (bundle / "sample_answer.txt").read_text(),
    )
    tokenizer = reference_tokenizer(checkpoint())
    assert test["prompt_tokens"] == len(tokenizer.encode(prompt, add_special_tokens=False))
    assert test["first_token_ms"] > 1 and test["tokens_per_s"] > 0
    assert found["long_test"]["verdict"] == "right"
    assert found["long_test"]["prompt_tokens"] > 2 * 16

    (bundle / "long_answer.txt").write_text("Paris")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["long_answer"]["certain"] = "Paris"
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(QualityError, match="not the simulation's"):
        deploy(bundle, sdk, None, as_json=True)
    assert json.loads(capsys.readouterr().out)["test"]["verdict"] == "right"

    (project.folder / "storage" / "qexport" / "tokenizer.json").write_text("damaged")
    (bundle / "sample_answer.txt").write_text("Paris")
    manifest = json.loads((bundle / "manifest.json").read_text())
    del (
        manifest["sample_answer"],
        manifest["long_answer"],
        manifest["least_qairt"],
    )  # as an earlier release wrote it
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(QualityError, match="not the simulation's"):
        deploy(bundle, sdk, None, as_json=True)
    assert set(json.loads(capsys.readouterr().out)["pushed"]) == {
        "tokenizer.json",
        "sample_answer.txt",
    }


def test_each_known_failure_gets_its_cause(project, sdk, monkeypatch):
    bundle = project.output / "SM8750"

    def refused(cause, error=InputError, serial=None):
        with pytest.raises(error, match=cause):
            deploy(bundle, sdk, serial, as_json=False)

    refused("Check --serial", serial="other")
    with monkeypatch.context() as patch:
        patch.setenv("SOC", "SM8550P")
        refused("chip is SM8550P, and the bundle loads only on SM8750")
    version = (sdk / "sdk.yaml").read_text()
    (sdk / "sdk.yaml").write_text(version.replace("2.51.0", "2.45.0"))
    refused("is QAIRT 2.45, and the bundle needs 2")
    (sdk / "sdk.yaml").write_text(version)
    assert list((project.folder / "storage").iterdir()) == []

    for printed, cause in {
        "Could not create context from binary for context index = 0 : err 5000": "newer compiler",
        "err 5005": "Lower target.vtcm_mb",
        'CANNOT LINK EXECUTABLE "./genie-t2t-run": library "a.so" not found': "library is missing",
        "Loaded 5000 tensors": "no answer on the phone. `adb logcat`",
        "[BEGIN]: Hi[END]": "answered 'Hi' on the phone, but its profile has no times",
    }.items():
        monkeypatch.setenv("FAILURE", printed)
        refused(cause, CompilerError)
    shutil.rmtree(sdk / "lib" / "hexagon-v79")
    refused("lacks lib/hexagon-v79/unsigned/libQnnHtpV79Skel.so")
    next(bundle.glob("*.bin")).write_text("cut short")
    refused(r"is damaged: .*bin \(changed\)")
    manifest = json.loads((file := bundle / "manifest.json").read_text())
    file.write_text(json.dumps(manifest | {"graphs": None}))
    refused("manifest.json is damaged")
    del manifest["files"]["sample_answer.txt"], manifest["platform"]  # as in the first release
    file.write_text(json.dumps(manifest))
    refused("a release with no acceptance test")


def test_a_files_name_stays_text_on_the_phone(tmp_path, monkeypatch):
    phone.install(tmp_path, monkeypatch)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-a").write_text("abc")
    names = [f"{phone.TEMPORARY}/{name}" for name in ("it's é;\n$(touch made) *", "missing")]
    Phone(None).push((tmp_path / "-a").relative_to(tmp_path), names[0])
    abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert Phone(None).checksums(names) == [abc, ""]
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("answer", "certain", "is_whole", "verdict"),
    [
        (" It is Paris.", "It is Paris.", True, "right"),
        ("It is Paris. Paris", "It is Paris.", False, "right"),
        ("It is Paris. Paris", "It is Paris.", True, "wrong"),
        ("It is Rome.", "It is Paris.", True, "wrong"),
        ("It is in Paris.", "It is", True, "near tie"),
        ("It was Paris.", "It is", True, "wrong"),
        ("", "", True, "wrong"),
    ],
)
def test_only_a_near_tie_excuses_another_answer(answer, certain, is_whole, verdict):
    assert judge(answer, Expected("It is Paris.", certain, is_whole)) == verdict


def test_a_doubtful_phone_is_warned_of_and_a_small_one_refused():
    manifest, sound = {"soc": "SM8750", "soc_model": 69}, Device("SM8750P", "16", 8 << 30, 4 << 30)
    assert list(device_warnings(sound, manifest, 3 << 30)) == []
    doubtful = list(device_warnings(replace(sound, soc="sun", android="14"), manifest, 5 << 30))
    words = ("does not know", "Android 14", "close other apps")
    assert [word in warning for word, warning in zip(words, doubtful, strict=True)] == [True] * 3
    with pytest.raises(InputError, match="in all"):
        refuse_device(sound, manifest, 9 << 30)
