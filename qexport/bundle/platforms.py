"""What each operating system needs from the QAIRT SDK, and how a bundle is run there."""

from dataclasses import dataclass
from importlib import resources

from qexport.bundle.manifest import PROMPT_FILE
from qexport.genie.config import GENIE_CONFIG

_ARGUMENTS = f"-c {GENIE_CONFIG} --prompt_file {PROMPT_FILE}"
ON_PHONE = "/data/local/tmp/qexport"


def posix_command(arguments: str = _ARGUMENTS) -> str:
    """Run Genie in the working directory, with the SDK's files that are there."""
    paths = "LD_LIBRARY_PATH=$PWD ADSP_LIBRARY_PATH=$PWD"
    return f"chmod +x genie-t2t-run && {paths} ./genie-t2t-run {arguments}"


@dataclass(frozen=True)
class Platform:
    name: str
    toolchain: str  # the SDK's folder under bin/ and lib/
    commands: tuple[str, ...]  # from the bundle's folder, once the SDK's files are in it
    wrappers: tuple[str, ...]  # the source files with which an app calls Genie
    program: str = "genie-t2t-run"
    library: str = "lib{}.so"
    signed: bool = False  # the NPU's library loads only with its catalog file

    def wrapper_files(self, embeds: bool = False) -> dict[str, bytes]:
        folder = resources.files("qexport.bundle") / "wrappers"
        names = ("embed.c" if embeds and name == "chat.c" else name for name in self.wrappers)
        return {f"app/{name}": (folder / name).read_bytes() for name in names}

    def sdk_files(self, htp_arch: int) -> dict[str, list[str]]:
        """List the SDK's files that a device needs, by their folder in the SDK."""
        names = ["Genie", "QnnHtp", "QnnSystem", "QnnHtpNetRunExtensions", f"QnnHtpV{htp_arch}Stub"]
        catalog = [f"libqnnhtpv{htp_arch}.cat"] * self.signed
        return {
            f"bin/{self.toolchain}/": [self.program],
            f"lib/{self.toolchain}/": [self.library.format(name) for name in names],
            f"lib/hexagon-v{htp_arch}/unsigned/": [f"libQnnHtpV{htp_arch}Skel.so", *catalog],
        }


PLATFORMS = {
    "android": Platform(
        "Android",
        "aarch64-android",
        (f"adb push . {ON_PHONE}", f"adb shell 'cd {ON_PHONE} && {posix_command()}'"),
        ("GenieChat.kt", "genie_jni.c"),
    ),
    "windows": Platform(
        "Windows",
        "aarch64-windows-msvc",
        (rf".\genie-t2t-run.exe {_ARGUMENTS}",),
        ("GenieChat.cs",),
        program="genie-t2t-run.exe",
        library="{}.dll",
        signed=True,
    ),
    "linux": Platform("Linux", "aarch64-oe-linux-gcc11.2", (posix_command(),), ("chat.c",)),
}
